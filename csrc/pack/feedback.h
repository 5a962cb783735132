// How a column's rounding error is passed on to later columns, so that the errors cancel on the usual inputs.
#pragma once

#include <vector>

#include "kernels/api.h"
#include "moments.h"

namespace unspool {

// The factors U D U^T of the covariance of a matrix's rotated inputs, block by block along its diagonal.
class Feedback {
 public:
  // The inputs are centred, then multiplied by `scale`, which has one for each column of the moments.
  Feedback(const Moments& moments, const float* scale);

  const int columns, block;

  // What a column takes of the error of each one before it in its block.
  const float* row(int column) const { return &factors_[size_t(column) * block]; }
  // What the column's own squared error then costs.
  float cost(int column) const { return row(column)[column % block]; }

 private:
  std::vector<float> factors_;
};

}  // namespace unspool
