// The rows of a pass, and products over them.
#include "pass.h"

#include "pack/panel.h"

namespace unspool {
namespace {

// Whether a product waits for memory rather than for arithmetic.
bool streamed(const Matrix& matrix, size_t tokens) { return quantised(matrix.format) && tokens <= kFewTokens; }

}  // namespace

Input Inputs::from(size_t row) const {
  if (quantised(matrix->format)) return {static_cast<Block*>(input.data) + row, input.stride};
  return {static_cast<float*>(input.data) + row * input.stride, input.stride};
}

void Pass::begin() {
  workspace_.for_pass.clear();
  workspace_.for_layer.clear();
  carried_.clear();
  angles.clear();
  for (const Run& run : runs) {
    for (int i = 0; i < run.count; ++i) tokens[run.row + i].run = &run;
  }
}

Table Pass::carry(int width) { return carried_.emplace_back(workspace_.for_pass.table(rows(), stride_for(width))); }

void Pass::keep_wanted() {
  int kept = 0;
  for (Run& run : runs) {
    const int skipped = run.count - run.wanted, from = run.row + skipped;
    if (from != kept) {
      std::copy(tokens.begin() + from, tokens.begin() + from + run.wanted, tokens.begin() + kept);
      for (const Table& table : carried_) std::copy(table[from], table[from + run.wanted], table[kept]);
    }
    run.position += skipped;
    run.count = run.wanted;
    run.row = kept;
    kept += run.wanted;
  }
  tokens.resize(kept);
}

void Pass::end_layer() {
  for (const Inputs& inputs : observed_) {
    const Linear& matrix = *inputs.matrix;
    (*observations_)[{matrix.name, matrix.index}].add(inputs.samples, inputs.rows, matrix.columns, kernels, pool);
  }
  observed_.clear();
  workspace_.for_layer.clear();
}

Inputs Pass::inputs_like(const Inputs& original, int rows) {
  const Linear& matrix = *original.matrix;
  if (!quantised(matrix.format)) {
    const Table table = scratch().table(rows, stride_for(matrix.columns));
    return {&matrix, rows, {table.data, table.stride}, {}};
  }
  const size_t stride = rows | 1;  // Odd, so that a token's groups do not compete for the same sets of the cache.
  return {&matrix, rows, {scratch().take(matrix.input_groups * stride * sizeof(Block)), stride}, {}};
}

Inputs Pass::inputs(const Linear& matrix, int rows) {
  Inputs inputs = inputs_like({&matrix, 0, {}, {}}, rows);
  if (observations_) {
    inputs.samples = scratch().table(rows, stride_for(matrix.columns));
    observed_.push_back(inputs);
  }
  return inputs;
}

void Pass::fill(const Inputs& inputs, int first_row, int rows, int first_group, int groups, const Table& values) const {
  const auto copy_to = [&](const Table& table) {
    for (int i = 0; i < rows; ++i) std::copy_n(values[i], groups * kGroup, table[first_row + i] + first_group * kGroup);
  };
  if (inputs.samples.data) copy_to(inputs.samples);
  if (quantised(inputs.matrix->format)) {
    const Input first = inputs.from(first_row);
    int filled = 0;
    for (const Matrix* part = inputs.matrix; part; part = part->rest) {
      if (part->input_group < filled) continue;  // It shares an earlier part's copy.
      const Input copy{static_cast<Block*>(first.data) + part->input_group * first.stride, first.stride};
      kernels.quantise(*part, first_group, groups, rows, values.data, values.stride, copy);
      filled += part->columns / kGroup;
    }
  } else {
    copy_to({static_cast<float*>(inputs.input.data), inputs.input.stride});
  }
}

void Pass::fill_row(const Inputs& inputs, int row, float* values, int size) const {
  std::fill(values + size, values + inputs.matrix->columns, 0.0f);
  fill(inputs, row, 1, 0, inputs.matrix->columns / kGroup, {values, 0});
}

void Pass::fill(const Source& source, std::initializer_list<const Inputs*> all) {
  const Table values = thread_table(source.width);
  each_row((*all.begin())->rows, [&](int row, int thread) {
    if (source.norm) {
      normalise(*source.norm, source.rows[row], source.width, values[thread]);
    } else {
      std::copy_n(source.rows[row], source.width, values[thread]);
    }
    for (const Inputs* inputs : all) {
      if (inputs) fill_row(*inputs, row, values[thread], source.width);
    }
  });
}

void Pass::copy_row(const Inputs& from, int from_row, const Inputs& to, int to_row) const {
  const Input source = from.from(from_row), target = to.from(to_row);
  if (!quantised(from.matrix->format)) {
    std::memcpy(target.data, source.data, from.matrix->columns * sizeof(float));
    return;
  }
  for (int group = 0; group < from.matrix->input_groups; ++group) {
    static_cast<Block*>(target.data)[group * target.stride] = static_cast<Block*>(source.data)[group * source.stride];
  }
}

Sweep Pass::sweep(const Matrix& matrix, int part_rows, size_t tokens, int beside) const {
  const int pairs = matrix.rows / part_rows / 2;
  // Pairs halve the count of tasks, and no thread may go idle for that.
  const bool paired =
      kernels.two_streams && streamed(matrix, tokens) && !matrix.rest && int64_t{pairs} * beside >= 3 * pool.threads();
  return {count_of(matrix.rows, part_rows), paired ? pairs : 0};
}

void Pass::multiply(const Inputs& inputs, const Target& target) {
  const Matrix& matrix = *inputs.matrix;
  const int panels = count_of(matrix.rows, kPanel);
  int task_panels = kernels.two_streams && streamed(matrix, inputs.rows) ? 1 : 4;
  // With many threads, a small matrix is better cut finely than in the best tiles.
  while (task_panels > 1 && count_of(inputs.rows, kBlockTokens) * panels < task_panels * pool.threads())
    task_panels /= 2;
  const Sweep plan = sweep(matrix, task_panels * kPanel, inputs.rows);
  each_block(inputs.rows, plan.tasks(), [&](int first, int count, int task, int) {
    const int panel = plan.part(task) * task_panels, pair_offset = plan.pair_offset(task) * task_panels;
    kernels.multiply({&matrix, panel, std::min(task_panels, panels - panel), inputs.from(first), count,
                      target.rows[first] + panel * kPanel, target.rows.stride, target.accumulate, target.scale,
                      pair_offset, size_t(pair_offset) * kPanel});
  });
}

Table Pass::project(const Source& source, const Linear& matrix) {
  const Inputs prepared = inputs(matrix, rows());
  const Table products = token_table(matrix.rows);
  fill(source, {&prepared});
  multiply(prepared, {products});
  return products;
}

}  // namespace unspool
