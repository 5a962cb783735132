// What calibration learns about the inputs of matrices.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "memory.h"

namespace unspool {

// Weighted sums over the tokens that a matrix has seen.
struct Moments {
  double weight = 0;
  std::vector<double> sums, squares;  // For each column.

  void add(const Table& samples, int rows, int columns);
};

// By a matrix's name and its index in a stack.
using Observations = std::map<std::pair<std::string, int>, Moments>;

}  // namespace unspool
