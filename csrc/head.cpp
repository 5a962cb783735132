// From hidden states to logits, whole or for some ids.
#include <numeric>

#include "pack.h"
#include "transformer.h"

namespace unspool {

void Transformer::prepare_head(const float* hidden, size_t rows) {
  reserve_inputs(rows);
  each_row(static_cast<int>(rows), [&](int row, int thread) {
    float* values = scratch_[thread];
    std::fill(std::copy_n(hidden + size_t(row) * shape_.width, shape_.width, values), values + residual_.stride(),
              0.0f);
    prepare_row(weights_.head, values, row);
  });
}

// Computes only the panels that hold a wanted id.
void Transformer::head_subset(const Subset& subset, int first_id, int end_id, int thread) const {
  const auto& ids = subset.ids;
  float* panel_logits = scratch_[thread];
  for (auto id = std::lower_bound(ids.begin(), ids.end(), first_id); id != ids.end() && *id < end_id;) {
    const int panel = *id / kPanel;
    const auto next = std::find_if(id, ids.end(), [&](int other) { return other / kPanel != panel; });
    for (int first = 0; first < subset.rows; first += kBlockTokens) {
      const int count = std::min(kBlockTokens, subset.rows - first);
      kernels_.multiply({&weights_.head, panel, 1, input(weights_.head, inputs_, subset.first_row + first), count,
                         panel_logits, kPanel, false});
      for (int row = 0; row < count; ++row) {
        float* logits = subset.logits + (first + row) * ids.size();
        for (auto at = id; at != next; ++at) logits[at - ids.begin()] = panel_logits[row * kPanel + *at % kPanel];
      }
    }
    id = next;
  }
}

// Whole rows and subsets share one sweep, so that the head is read from memory once.
void Transformer::head(const float* hidden, size_t full_rows, float* logits, const std::vector<Subset>& subsets) {
  constexpr int kTaskIds = 2 * kGroup;
  revive_pool();
  probe_.reset();
  size_t rows = full_rows;
  for (const Subset& subset : subsets) rows += subset.rows;
  if (rows == 0) return;
  prepare_head(hidden, rows);
  const size_t vocab = shape_.vocab;
  const Sweep plan = sweep(weights_.head, kTaskIds, full_rows);
  pool_->run(plan.tasks(), [&](int task, int thread) {
    const int first_id = plan.part(task) * kTaskIds, ids = std::min(kTaskIds, shape_.vocab - first_id);
    const int twin_ids = plan.twin(task) * kTaskIds;
    for (size_t first = 0; first < full_rows; first += kBlockTokens) {
      const int count = static_cast<int>(std::min<size_t>(kBlockTokens, full_rows - first));
      float* output = logits + first * vocab + first_id;
      const bool ragged = ids % kPanel;  // The last panel's padding must not run into the next row.
      kernels_.multiply({&weights_.head, first_id / kPanel, count_of(ids, kPanel), input(weights_.head, inputs_, first),
                         count, ragged ? scratch_[thread] : output, ragged ? kTaskIds : vocab, false, twin_ids / kPanel,
                         size_t(twin_ids)});
      for (int row = 0; ragged && row < count; ++row) {
        std::copy_n(scratch_[thread] + row * kTaskIds, ids, output + row * vocab);
      }
    }
    for (const Subset& subset : subsets) {
      head_subset(subset, first_id, first_id + ids, thread);
      if (twin_ids) head_subset(subset, first_id + twin_ids, first_id + twin_ids + ids, thread);
    }
  });
}

void Transformer::head_weights(float* output) const {
  const Matrix& head = weights_.head;
  const auto along_shift = [&](const float* row) {
    return std::inner_product(row, row + shape_.width, head.shift, 0.0);
  };
  const double energy = head.shift && head.bias ? along_shift(head.shift) : 0;
  std::vector<float> row(head.columns);
  for (int id = 0; id < shape_.vocab; ++id, output += shape_.width) {
    unpack_row(head, id, row.data());
    std::copy_n(row.data(), shape_.width, output);
    // The bias is the unrounded row's product with the usual input, and the logits use it; so must this row.
    const double missing = energy > 0 ? (head.bias[id] - along_shift(output)) / energy : 0;
    for (int i = 0; missing != 0 && i < shape_.width; ++i) output[i] += static_cast<float>(missing * head.shift[i]);
  }
}

}  // namespace unspool
