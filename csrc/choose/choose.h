// Choosing a token from a row of logits, with no full sort. backends/protocol.py states the rules.
#pragma once

#include <cstdint>
#include <vector>

namespace unspool::choose {

constexpr int kNothingLeft = -1;
constexpr int kNotFinite = -2;

struct Row {
  const float* values;
  int size;
};

struct Sampling {
  double temperature;
  int64_t top_k;
  double top_p;
  double min_p;
};

struct Entry {
  float value;
  int column;
};

int draw(Row row, Sampling sampling, uint64_t key);
std::vector<Entry> top(Row row, int64_t count);
double log_normaliser(Row row);
void keep(float* values, int size, const uint32_t* bits);

}  // namespace unspool::choose
