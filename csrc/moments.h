// What calibration learns about the inputs of matrices.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "kernels/api.h"
#include "memory.h"
#include "pool.h"

namespace unspool {

// Weighted sums over the tokens that a matrix has seen.
struct Moments {
  double weight = 0;
  std::vector<double> sums, squares;  // For each column.
  // Unless `block` is 0, the products of the columns within each block of that many. A column keeps those up to the
  // end of its own group, which takes little over half the memory.
  int block = 0;
  std::vector<float> products;

  // Where a column's products begin.
  size_t place(int column) const;
  // Overwrites the samples.
  void add(const Table& samples, int rows, int columns, const Kernels& kernels, Pool& pool);

 private:
  void add_products(const Table& samples, int rows, int columns, const Kernels& kernels, Pool& pool);
};

// By a matrix's name and its index in a stack.
using Observations = std::map<std::pair<std::string, int>, Moments>;

}  // namespace unspool
