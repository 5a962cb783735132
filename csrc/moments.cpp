// The sums are plain ones in a fixed order, so that the packed weights do not depend on the CPU or the threads.
#include "moments.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace unspool {

void Moments::add(const Table& samples, int rows, int columns) {
  if (rows == 0) return;
  std::vector<double> energies(rows);
  for (int row = 0; row < rows; ++row) {
    const double energy = std::inner_product(samples[row], samples[row] + columns, samples[row], 0.0);
    energies[row] = std::isnan(energy) ? INFINITY : energy;
  }
  // A sequence's first token can be a thousand times larger than the rest, and must not drown them.
  std::vector<double> ranked = energies;
  std::nth_element(ranked.begin(), ranked.begin() + (rows - 1) / 2, ranked.end());
  const double ceiling = 4 * ranked[(rows - 1) / 2];

  sums.resize(columns);
  squares.resize(columns);
  for (int row = 0; row < rows; ++row) {
    const double share = energies[row] > ceiling ? ceiling / energies[row] : 1;
    weight += share;
    for (int column = 0; column < columns; ++column) {
      const double value = samples[row][column];
      sums[column] += share * value;
      squares[column] += share * value * value;
    }
  }
}

}  // namespace unspool
