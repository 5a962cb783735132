// From hidden states to logits, whole or for some ids.
#pragma once

#include "pass.h"

namespace unspool {

// Rows of hidden states that want only some logits.
struct Subset {
  size_t first_row;
  int rows;
  std::vector<int> ids;  // Ascending.
  float* logits;         // [rows][ids.size()]
};

class Head {
 public:
  Head(const Spec& spec, const Weights& weights, int vocab, int width);

  const Linear& matrix() const { return matrix_; }
  int width() const { return width_; }
  // The first `full_rows` of `hidden`, [rows][width], get whole rows of `logits`; the subsets name the others.
  void run(Pass& pass, const float* hidden, size_t full_rows, float* logits, const std::vector<Subset>& subsets) const;
  // Only makes its inputs, which is all that calibration needs.
  Inputs prepare(Pass& pass, const float* hidden, size_t rows) const;
  // Writes the matrix as floats, [vocab][width].
  void unpack(float* output) const;

 private:
  void multiply(const Pass& pass, Product product) const;
  void run_subset(const Pass& pass, const Inputs& inputs, const Subset& subset, int first_id, int end_id,
                  float* scratch) const;

  const int width_;
  const Linear matrix_;
  const float scale_;
  const float soft_cap_;  // 0 for none.
};

}  // namespace unspool
