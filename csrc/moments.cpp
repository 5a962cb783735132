// The sums are plain ones in a fixed order, so that the packed weights do not depend on the CPU or the threads.
#include "moments.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace unspool {

size_t Moments::place(int column) const {
  const auto triangle = [](size_t groups) { return groups * (groups + 1) / 2 * kGroup * kGroup; };
  const size_t group = column % block / kGroup;
  return column / block * triangle(block / kGroup) + triangle(group) + column % kGroup * (group + 1) * kGroup;
}

void Moments::add(const Table& samples, int rows, int columns, const Kernels& kernels, Pool& pool) {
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
    const double root = std::sqrt(share);
    weight += share;
    for (int column = 0; column < columns; ++column) {
      const double value = samples[row][column];
      sums[column] += share * value;
      squares[column] += share * value * value;
      samples[row][column] = static_cast<float>(root * value);
    }
  }
  if (block) add_products(samples, rows, columns, kernels, pool);
}

void Moments::add_products(const Table& samples, int rows, int columns, const Kernels& kernels, Pool& pool) {
  constexpr int kSteps = 96;  // So that both sides of a product stay in the CPU's cache.
  products.resize(place(columns));
  pool.run(columns / kGroup, [&](int group, int) {
    const int start = group * kGroup, earlier = start % block;
    float transposed[kGroup][kSteps];
    for (int first = 0; first < rows; first += kSteps) {
      const int steps = std::min(kSteps, rows - first);
      for (int step = 0; step < steps; ++step) {
        for (int i = 0; i < kGroup; ++i) transposed[i][step] = samples[first + step][start + i];
      }
      kernels.add_product({kGroup, steps, earlier + kGroup, transposed[0], samples[first] + start - earlier,
                           &products[place(start)], kSteps, samples.stride, size_t(earlier + kGroup)});
    }
  });
}

}  // namespace unspool
