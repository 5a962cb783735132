// The forward pass, from tokens to the head's input.
#include <cmath>

#include "pack.h"
#include "transformer.h"

namespace unspool {
namespace {

size_t input_bytes(const Matrix& matrix) {
  return quantised(matrix.format) ? matrix.columns / kGroup * sizeof(Block) : matrix.columns * sizeof(float);
}

// Whether a product waits for memory rather than for arithmetic.
bool streamed(const Matrix& matrix, size_t tokens) { return quantised(matrix.format) && tokens <= kFewTokens; }

}  // namespace

Transformer::Transformer(Weights weights, const Kernels& kernels, int threads)
    : weights_(std::move(weights)),
      shape_(weights_.shape),
      kernels_(kernels),
      half_cache_(quantised(weights_.layers[0].qkv.format)),
      attention_tokens_(std::clamp(kAttentionRows / shape_.group(), 1, kPage)),
      pool_(std::make_unique<Pool>(threads)),
      residual_(padded(shape_.width, kGroup)),
      angles_(shape_.head_size),
      qkv_(weights_.layers[0].qkv.rows),
      attended_(weights_.layers[0].out.columns),
      queries_(shape_.group() * shape_.head_width()),
      partials_(shape_.group() * (shape_.head_width() + 16)) {
  size_t widest = input_bytes(weights_.head), widest_inner = 0;
  for (const Layer& layer : weights_.layers) {
    widest = std::max({widest, input_bytes(layer.qkv), input_bytes(layer.out), input_bytes(layer.up)});
    widest_inner = std::max(widest_inner, input_bytes(layer.down));
  }
  // An odd count of cache lines, so that the rows of a tile do not compete for the same sets.
  inputs_ = Table<uint8_t>(padded(widest, 64) | 64);
  inner_inputs_ = Table<uint8_t>(padded(widest_inner, 64) | 64);
  scratch_ = Table<float>(
      std::max({size_t{kBlockTokens * 2 * kGroup}, residual_.stride(), 2 * attention_tokens_ * partials_.stride()}));
  scratch_.reserve(threads);
}

Transformer::~Transformer() {
  if (pool_->orphaned()) static_cast<void>(pool_.release());
}

void Transformer::revive_pool() {
  if (!pool_->orphaned()) return;
  auto fresh = std::make_unique<Pool>(pool_->threads());
  static_cast<void>(pool_.release());
  pool_ = std::move(fresh);
}

void Transformer::forward(const std::vector<Feed>& feeds, float* hidden, std::optional<Probe> probe) {
  revive_pool();
  probe_ = probe;
  for (const Feed& feed : feeds) feed.sequence->reserve(static_cast<int>(feed.tokens.size()));
  runs_.clear();
  tokens_.clear();
  for (const Feed& feed : feeds) {
    const int size = static_cast<int>(feed.tokens.size()), start = feed.sequence->length();
    uint8_t* const* pages = feed.sequence->pages();
    for (int done = 0; done < size;) {
      const int row = static_cast<int>(tokens_.size()), count = std::min(size - done, kPassTokens - row);
      const int first_wanted = std::max(done, size - feed.rows), wanted = std::max(0, done + count - first_wanted);
      float* output = wanted ? hidden + (feed.first_row + first_wanted - (size - feed.rows)) * shape_.width : nullptr;
      runs_.push_back({pages, start + done, count, row, wanted, output});
      for (const int end = done + count; done < end; ++done) {
        tokens_.push_back({feed.tokens[done], start + done, pages[(start + done) / kPage]});
      }
      if (tokens_.size() == kPassTokens) run_pass();
    }
  }
  if (!tokens_.empty()) run_pass();
  for (const Feed& feed : feeds) feed.sequence->advance(static_cast<int>(feed.tokens.size()));
}

void Transformer::reserve(int tokens) {
  for (Table<float>* table : {&residual_, &angles_, &qkv_, &attended_}) table->reserve(tokens);
  reserve_inputs(tokens);
  inner_inputs_.reserve(block_stride_);
  queries_.reserve(tokens * shape_.kv_heads);
}

void Transformer::reserve_inputs(size_t tokens) {
  block_stride_ = tokens | 1;  // Odd, so that a token's groups do not compete for the same sets of the cache.
  inputs_.reserve(block_stride_);
}

void Transformer::run_pass() {
  int rows = static_cast<int>(tokens_.size());
  reserve(rows);
  planned_window_ = -1;
  each_row(rows, [&](int row, int thread) { embed(row, thread); });
  if (probe_) {
    run_probe(rows);
  } else {
    for (int index = 0; index < shape_.layers(); ++index) rows = run_layer(index, rows);
  }
  for (const Run& run : runs_) {
    for (int i = 0; i < run.wanted; ++i) {
      normalise(weights_.final_norm, residual_[run.row + i], scratch_[0]);
      std::copy_n(scratch_[0], shape_.width, run.hidden + size_t(i) * shape_.width);
    }
  }
  runs_.clear();
  tokens_.clear();
}

// Returns how many rows go on.
int Transformer::run_layer(int index, int rows) {
  const Layer& layer = weights_.layers[index];
  prepare_normalised(layer.attention_norm, layer.qkv, rows);
  multiply(layer.qkv, inputs_, rows, qkv_, false);
  each_row(rows, [&](int row, int) { place_heads(index, row); });
  if (index + 1 == shape_.layers() && !probe_) rows = keep_wanted();
  attend(index);
  each_row(rows, [&](int row, int) { prepare_row(layer.out, attended_[row], row); });
  multiply(layer.out, inputs_, rows, residual_, true);
  prepare_normalised(layer.feed_norm, layer.up, rows);
  expand(layer, rows);
  multiply(layer.down, inner_inputs_, rows, residual_, true);
  return rows;
}

void Transformer::run_probe(int rows) {
  const int width = shape_.width;
  for (int row = 0; probe_->before && row < rows; ++row, probe_->before += width) {
    std::copy_n(probe_->before, width, residual_[row]);
  }
  run_layer(probe_->layer, rows);
  for (int row = 0; row < rows; ++row) probe_->after = std::copy_n(residual_[row], width, probe_->after);
  const auto matrices = weights_.layers[probe_->layer].matrices();
  for (int i = 0; i < 4; ++i) probe_->inputs[i] += size_t(rows) * matrices[i]->columns;
}

void Transformer::record(const Matrix& matrix, int first_group, int groups, const float* values, int row) const {
  const auto matrices = weights_.layers[probe_->layer].matrices();
  float* inputs = probe_->inputs[std::find(matrices.begin(), matrices.end(), &matrix) - matrices.begin()];
  std::copy_n(values, groups * kGroup, inputs + size_t(row) * matrix.columns + first_group * kGroup);
}

void Transformer::embed(int row, int thread) {
  const Token& token = tokens_[row];
  float* residual = residual_[row];
  unpack_row(weights_.embedding, token.id, residual);
  std::fill(residual + shape_.width, residual + residual_.stride(), 0.0f);
  const size_t pairs = shape_.frequencies.size();
  if (pairs == 0) {
    unpack_row(weights_.positions, token.position, scratch_[thread]);
    for (int i = 0; i < shape_.width; ++i) residual[i] += scratch_[thread][i];
  }
  for (size_t i = 0; i < pairs; ++i) {
    // The angle is rounded to float32 first, as it was when the model was trained.
    const double angle = static_cast<float>(token.position) * shape_.frequencies[i];
    angles_[row][i] = static_cast<float>(std::cos(angle)) * shape_.rotary_scale;
    angles_[row][pairs + i] = static_cast<float>(std::sin(angle)) * shape_.rotary_scale;
  }
}

// Once the last layer has stored its keys and values, only the tokens whose hidden states are wanted need go on.
int Transformer::keep_wanted() {
  planned_window_ = -1;
  int rows = 0;
  for (Run& run : runs_) {
    const int skipped = run.count - run.wanted, from = run.row + skipped;
    const auto move = [&](const Table<float>& table, size_t base) {
      std::memmove(table[base + rows], table[base + from], run.wanted * table.stride() * sizeof(float));
    };
    if (from != rows) {
      move(residual_, 0);
      for (int head = 0; head < shape_.kv_heads; ++head) move(queries_, head * tokens_.size());
    }
    run.position += skipped;
    run.count = run.wanted;
    run.row = rows;
    rows += run.wanted;
  }
  return rows;
}

Input Transformer::input(const Matrix& matrix, const Table<uint8_t>& table, size_t row) const {
  if (quantised(matrix.format)) return {table[0] + row * sizeof(Block), block_stride_};
  return {table[row], table.stride() / sizeof(float)};
}

// Writes some groups of some tokens' input to a matrix, from `first_row` of the table on.
void Transformer::prepare(const Matrix& matrix, int first_group, int groups, int tokens, const float* values,
                          size_t stride, const Table<uint8_t>& table, int first_row) const {
  for (int i = 0; probe_ && i < tokens; ++i) record(matrix, first_group, groups, values + i * stride, first_row + i);
  const Input target = input(matrix, table, first_row);
  if (quantised(matrix.format)) return kernels_.quantise(matrix, first_group, groups, tokens, values, stride, target);
  float* output = static_cast<float*>(target.data) + first_group * kGroup;
  for (int i = 0; i < tokens; ++i) std::copy_n(values + i * stride, groups * kGroup, output + i * target.stride);
}

void Transformer::prepare_row(const Matrix& matrix, const float* values, int row) const {
  prepare(matrix, 0, matrix.columns / kGroup, 1, values, 0, inputs_, row);
}

void Transformer::normalise(const Norm& norm, const float* input, float* output) const {
  kernels_.normalise(input, shape_.width, norm.gain, norm.bias, shape_.epsilon, shape_.layer_norm, output);
  std::fill(output + shape_.width, output + residual_.stride(), 0.0f);
}

void Transformer::prepare_normalised(const Norm& norm, const Matrix& matrix, int rows) {
  each_row(rows, [&](int row, int thread) {
    normalise(norm, residual_[row], scratch_[thread]);
    prepare_row(matrix, scratch_[thread], row);
  });
}

Transformer::Sweep Transformer::sweep(const Matrix& matrix, int part_rows, size_t tokens) const {
  const int pairs = matrix.rows / part_rows / 2;
  // Pairs halve the count of tasks, and no thread may go idle for that.
  const bool paired = kernels_.two_streams && streamed(matrix, tokens) && pairs >= 3 * pool_->threads();
  return {count_of(matrix.rows, part_rows), paired ? pairs : 0};
}

void Transformer::multiply(const Matrix& matrix, const Table<uint8_t>& inputs, int rows, const Table<float>& output,
                           bool add) {
  const int panels = count_of(matrix.rows, kPanel), size = !streamed(matrix, rows) ? 4 : kernels_.two_streams ? 1 : 2;
  const Sweep plan = sweep(matrix, size * kPanel, rows);
  each_block(rows, plan.tasks(), [&](int first, int count, int task, int) {
    const int panel = plan.part(task) * size, twin = plan.twin(task) * size;
    kernels_.multiply({&matrix, panel, std::min(size, panels - panel), input(matrix, inputs, first), count,
                       output[first] + panel * kPanel, output.stride(), add, twin, size_t(twin) * kPanel});
  });
}

// The first half of the feed-forward block. A task makes whole groups of the second half's input, so the wide
// activations never leave the cache as floats.
void Transformer::expand(const Layer& layer, int rows) {
  const int width = shape_.gated ? 2 * kGroup : kGroup, panels = width / kPanel;
  const Sweep plan = sweep(layer.up, width, rows);
  each_block(rows, plan.tasks(), [&](int first, int count, int task, int thread) {
    const int group = plan.part(task), twin = plan.twin(task), size = count * width;
    float* values = scratch_[thread];
    kernels_.multiply({&layer.up, group * panels, panels, input(layer.up, inputs_, first), count, values, size_t(width),
                       false, twin * panels, size_t(size)});
    for (float* row = values; row < values + (twin ? 2 : 1) * size; row += width) {
      kernels_.activate(shape_.activation, row, shape_.gated ? row + kGroup : nullptr, kGroup);
    }
    prepare(layer.down, group, 1, count, values, width, inner_inputs_, first);
    if (twin) prepare(layer.down, group + twin, 1, count, values + size, width, inner_inputs_, first);
  });
}

}  // namespace unspool
