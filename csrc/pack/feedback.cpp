// From the moments of a matrix's inputs to the factors of their covariance.
#include "pack/feedback.h"

#include <algorithm>
#include <cmath>

#include "pack/panel.h"

namespace unspool {
namespace {

// Added to the diagonal, as a share of its mean. Few tokens for a block's size make some directions look idle.
float damping(int size, double tokens) { return static_cast<float>(0.01 + 0.25 * size / tokens); }

void fill_covariance(const Moments& moments, const float* scale, int start, int size, const Table& matrix) {
  const auto mean = [&](int i) { return moments.sums[start + i] / moments.weight; };
  for (int i = 0; i < size; ++i) {
    for (int j = 0; j <= i; ++j) {
      const double product = moments.products[moments.place(start + i) + j] / moments.weight;
      const double covariance = (product - mean(i) * mean(j)) * scale[start + i] * scale[start + j];
      matrix[i][j] = matrix[j][i] = static_cast<float>(covariance);
    }
  }
}

void rotate_both_sides(const Table& matrix, int size) {
  for (int side = 0; side < 2; ++side) {
    for (int i = 0; i < size; ++i) rotate(matrix[i], size);
    for (int i = 0; i < size; ++i) {
      for (int j = 0; j < i; ++j) std::swap(matrix[i][j], matrix[j][i]);
    }
  }
}

// In place, in the lower triangle, from the last column to the first. Returns whether the matrix was fit for it.
bool factorise(const Table& matrix, int size, float damping) {
  double trace = 0;
  for (int i = 0; i < size; ++i) trace += matrix[i][i];
  const float inverse = static_cast<float>(size / trace);
  for (int i = 0; i < size; ++i) {
    for (int j = 0; j <= i; ++j) matrix[i][j] = matrix[i][j] * inverse + (i == j ? damping : 0);
  }
  for (int column = size - 1; column >= 0; --column) {
    float* const own = matrix[column];
    if (!(own[column] > damping / 2 && std::isfinite(own[column]))) return false;
    for (int i = 0; i < column; ++i) {
      const float share = own[i] / own[column];
      for (int j = 0; j <= i; ++j) matrix[i][j] -= share * own[j];
    }
    for (int i = 0; i < column; ++i) own[i] /= own[column];
  }
  return true;
}

}  // namespace

Feedback::Feedback(const Moments& moments, const float* scale)
    : columns(static_cast<int>(moments.sums.size())), block(moments.block), factors_(size_t(columns) * block) {
  for (int start = 0; start < columns; start += block) {
    const int size = std::min(block, columns - start);
    const Table matrix{&factors_[size_t(start) * block], size_t(block)};
    fill_covariance(moments, scale, start, size, matrix);
    rotate_both_sides(matrix, size);
    if (factorise(matrix, size, damping(size, moments.weight))) continue;
    // Inputs that never varied, or were not finite, get plain rounding.
    std::fill(matrix[0], matrix[size], 0.0f);
    for (int i = 0; i < size; ++i) matrix[i][i] = 1;
  }
}

}  // namespace unspool
