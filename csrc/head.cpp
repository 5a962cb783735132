// The head's product, cut into tasks by token id.
#include "head.h"

#include <numeric>

#include "pack/panel.h"

namespace unspool {

Head::Head(const Spec& spec, const Weights& weights, int vocab, int width)
    : width_(width),
      matrix_(weights.matrix(spec["matrix"], vocab, width)),
      scale_(spec.number("scale")),
      soft_cap_(spec.number("soft_cap")) {}

Inputs Head::prepare(Pass& pass, const float* hidden, size_t rows) const {
  const Inputs inputs = pass.inputs(matrix_, static_cast<int>(rows));
  pass.fill({{const_cast<float*>(hidden), size_t(width_)}, width_, nullptr}, {&inputs});
  return inputs;
}

void Head::multiply(const Pass& pass, Product product) const {
  product.scale = scale_;
  pass.kernels.multiply(product);
  for (int row = 0; soft_cap_ != 0 && row < product.tokens; ++row) {
    float* logits = product.output + row * product.output_stride;
    pass.kernels.soft_cap(logits, soft_cap_, product.panels * kPanel);
    if (product.pair_offset) pass.kernels.soft_cap(logits + product.pair_output, soft_cap_, product.panels * kPanel);
  }
}

// Computes only the panels that hold a wanted id.
void Head::run_subset(const Pass& pass, const Inputs& inputs, const Subset& subset, int first_id, int end_id,
                      float* scratch) const {
  const auto& ids = subset.ids;
  for (auto id = std::lower_bound(ids.begin(), ids.end(), first_id); id != ids.end() && *id < end_id;) {
    const int panel = *id / kPanel;
    const auto next = std::find_if(id, ids.end(), [&](int other) { return other / kPanel != panel; });
    for (int first = 0; first < subset.rows; first += kBlockTokens) {
      const int count = std::min(kBlockTokens, subset.rows - first);
      multiply(pass, {&matrix_, panel, 1, inputs.from(subset.first_row + first), count, scratch, kPanel, false});
      for (int row = 0; row < count; ++row) {
        float* logits = subset.logits + (first + row) * ids.size();
        for (auto at = id; at != next; ++at) logits[at - ids.begin()] = scratch[row * kPanel + *at % kPanel];
      }
    }
    id = next;
  }
}

// Whole rows and subsets share one sweep, so that the head is read from memory once.
void Head::run(Pass& pass, const float* hidden, size_t full_rows, float* logits,
               const std::vector<Subset>& subsets) const {
  constexpr int kTaskIds = 2 * kGroup;
  size_t rows = full_rows;
  for (const Subset& subset : subsets) rows += subset.rows;
  if (rows == 0) return;
  const Inputs inputs = prepare(pass, hidden, rows);
  const Table scratch = pass.thread_table(kBlockTokens * kTaskIds);
  const size_t vocab = matrix_.rows;
  const Sweep sweep = pass.sweep(matrix_, kTaskIds, full_rows);
  pass.pool.run(sweep.tasks(), [&](int task, int thread) {
    const int first_id = sweep.part(task) * kTaskIds, ids = std::min(kTaskIds, matrix_.rows - first_id);
    const int pair_ids = sweep.pair_offset(task) * kTaskIds;
    for (size_t first = 0; first < full_rows; first += kBlockTokens) {
      const int count = static_cast<int>(std::min<size_t>(kBlockTokens, full_rows - first));
      float* output = logits + first * vocab + first_id;
      const bool ragged = ids % kPanel;  // The last panel's padding must not run into the next row.
      multiply(pass, {&matrix_, first_id / kPanel, count_of(ids, kPanel), inputs.from(first), count,
                      ragged ? scratch[thread] : output, ragged ? kTaskIds : vocab, false, 1, pair_ids / kPanel,
                      size_t(pair_ids)});
      for (int row = 0; ragged && row < count; ++row) {
        std::copy_n(scratch[thread] + row * kTaskIds, ids, output + row * vocab);
      }
    }
    for (const Subset& subset : subsets) {
      run_subset(pass, inputs, subset, first_id, first_id + ids, scratch[thread]);
      if (pair_ids) run_subset(pass, inputs, subset, first_id + pair_ids, first_id + pair_ids + ids, scratch[thread]);
    }
  });
  pass.end_layer();
}

void Head::unpack(float* output) const {
  const auto along_shift = [&](const float* row) { return std::inner_product(row, row + width_, matrix_.shift, 0.0); };
  const double energy = matrix_.shift && matrix_.bias ? along_shift(matrix_.shift) : 0;
  std::vector<float> row(matrix_.columns);
  for (int id = 0; id < matrix_.rows; ++id, output += width_) {
    unpack_row(matrix_, id, 0, matrix_.columns, row.data());
    std::copy_n(row.data(), width_, output);
    // The bias is the unrounded row's product with the usual input, and the logits use it; so must this row.
    const double missing = energy > 0 ? (matrix_.bias[id] - along_shift(output)) / energy : 0;
    for (int i = 0; missing != 0 && i < width_; ++i) output[i] += static_cast<float>(missing * matrix_.shift[i]);
  }
}

}  // namespace unspool
