// Every pass is a plain loop for the compiler to vectorise. Sums are integers, so they do not depend on the vector
// width.
#include "choose.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 12
#define PER_CPU __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define PER_CPU
#endif

namespace unspool::choose {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLn2 = 0.69314718f;
constexpr int kBlock = 256;
constexpr int kMassBits = 30;
constexpr double kSmallestTemperature = 1e-30;

template <class To, class From>
inline To reinterpret(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Whether a column ranks before `cut`: by value, then by the lower column.
inline bool ahead(float value, int column, Entry cut) {
  return (value > cut.value) | ((value == cut.value) & (column < cut.column));
}

inline bool ranks_before(Entry a, Entry b) { return ahead(a.value, a.column, b); }

constexpr Entry kNoCut{-kInfinity, 0};

// Makes a float's bits order as an integer does, and back again. Integer maxima vectorise without fast-math.
inline int32_t ordered(int32_t bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

// The largest value, or NaN if any is NaN or +inf.
PER_CPU float largest(const float* values, int size) {
  int32_t best = ordered(reinterpret<int32_t>(-kInfinity)), bad = 0;
  for (int i = 0; i < size; ++i) {
    const int32_t rank = ordered(reinterpret<int32_t>(values[i]));
    best = rank > best ? rank : best;
    bad |= !(values[i] < kInfinity);
  }
  return bad ? std::numeric_limits<float>::quiet_NaN() : reinterpret<float>(ordered(best));
}

Entry best_entry(Row row) {
  Entry best{-kInfinity, kNothingLeft};
  for (int start = 0; start < row.size; start += kBlock) {
    const float value = largest(row.values + start, std::min(kBlock, row.size - start));
    if (std::isnan(value)) return {value, kNotFinite};
    if (value > best.value) best = {value, start};
  }
  while (best.column >= 0 && row.values[best.column] != best.value) ++best.column;
  return best;
}

// exp(x) for x <= 0, rounded to a multiple of 2^-kMassBits.
inline int32_t weight(float x) {
  constexpr float kRound = 12582912.0f;
  x = x > -30.0f ? x : -30.0f;
  const float whole = (x * (1 / kLn2) + kRound) - kRound;
  const float r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f;
  const float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  const float power = reinterpret<float>((static_cast<int32_t>(whole) + 127 + kMassBits) << 23);
  return static_cast<int32_t>(series * power + 0.5f);
}

PER_CPU int64_t mass_ahead(const float* values, int size, float best, float scale, Entry cut) {
  int64_t mass = 0;
  for (int i = 0; i < size; ++i) {
    mass += weight((values[i] - best) * scale) & -static_cast<int32_t>(ahead(values[i], i, cut));
  }
  return mass;
}

inline uint32_t mix(uint32_t h) {
  h = (h ^ (h >> 16)) * 0x85EBCA6Bu;
  h = (h ^ (h >> 13)) * 0xC2B2AE35u;
  return h ^ (h >> 16);
}

inline uint32_t random_bits(uint64_t key, uint32_t id) {
  return mix(mix(id + static_cast<uint32_t>(key)) ^ static_cast<uint32_t>(key >> 32));
}

struct Race {
  Row row;
  Entry best;
  float scale;
  uint64_t key;

  double score(int column) const {
    const double uniform = (random_bits(key, column) + 0.5) / 4294967296.0;
    return (row.values[column] - best.value) * scale - std::log(-std::log1p(-uniform));
  }
};

// An upper bound on each column's score, from the exponent of its random bits: two logarithms a column would cost
// more than all the rest.
PER_CPU void bound_scores(const Race& race, int start, int size, Entry cut, float* __restrict bounds) {
  const float* values = race.row.values + start;
  const float best = race.best.value, scale = race.scale;
  const uint64_t key = race.key;
  for (int i = 0; i < size; ++i) {
    const auto half = static_cast<float>(static_cast<int32_t>(random_bits(key, start + i) >> 1));
    const auto zeros = static_cast<float>(127 + 31 - (reinterpret<int32_t>(half) >> 23));
    const float bound = (values[i] - best) * scale + zeros * kLn2 + 0.01f;
    bounds[i] = ahead(values[i], start + i, cut) ? bound : -kInfinity;
  }
}

Entry winner_ahead(const Race& race, Entry cut) {
  int winner = race.best.column;
  double to_beat = race.score(winner);
  float bounds[kBlock];
  for (int start = 0; start < race.row.size; start += kBlock) {
    const int size = std::min(kBlock, race.row.size - start);
    bound_scores(race, start, size, cut, bounds);
    if (largest(bounds, size) < to_beat) continue;
    for (int i = 0; i < size; ++i) {
      if (bounds[i] < to_beat) continue;
      if (const double score = race.score(start + i); score > to_beat) to_beat = score, winner = start + i;
    }
  }
  return {race.row.values[winner], winner};
}

PER_CPU void keep_whole_words(float* __restrict values, int words, const uint32_t* __restrict bits) {
  for (int word = 0; word < words; ++word, values += 32) {
    const uint32_t set = bits[word];
#pragma GCC unroll 1
    for (uint32_t i = 0; i < 32; ++i) values[i] = (set >> i) & 1 ? values[i] : -kInfinity;
  }
}

}  // namespace

std::vector<Entry> top(Row row, int64_t count) {
  std::vector<Entry> heap;  // The worst of the best so far is in front.
  float to_beat = -kInfinity;
  for (int start = 0; start < row.size && count > 0; start += kBlock) {
    const int end = start + std::min(kBlock, row.size - start);
    if (largest(row.values + start, end - start) <= to_beat) continue;
    for (int column = start; column < end; ++column) {
      if (!(row.values[column] > to_beat)) continue;
      heap.push_back({row.values[column], column});
      std::push_heap(heap.begin(), heap.end(), ranks_before);
      if (static_cast<int64_t>(heap.size()) > count) {
        std::pop_heap(heap.begin(), heap.end(), ranks_before);
        heap.pop_back();
      }
      if (static_cast<int64_t>(heap.size()) == count) to_beat = heap.front().value;
    }
  }
  std::sort_heap(heap.begin(), heap.end(), ranks_before);
  return heap;
}

int draw(Row row, Sampling sampling, uint64_t key) {
  const Entry best = best_entry(row);
  if (best.column < 0 || !(sampling.temperature >= kSmallestTemperature)) return best.column;
  const Race race{row, best, static_cast<float>(std::max(1 / sampling.temperature, kSmallestTemperature)), key};
  const auto mass = [&](Entry cut) {
    return static_cast<double>(mass_ahead(row.values, row.size, best.value, race.scale, cut));
  };

  Entry cut = kNoCut;
  if (sampling.top_k > 0 && sampling.top_k < row.size) {
    const Entry last = top(row, sampling.top_k).back();
    cut = {last.value, last.column + 1};
  }
  const bool has_nucleus = sampling.top_p < 1;
  double nucleus = -1;
  const Entry top_k_cut = cut;
  if (sampling.min_p > 0) {
    const double floor = best.value + sampling.temperature * std::log(std::min(sampling.min_p, 1.0));
    if (floor > cut.value && floor > -std::numeric_limits<float>::max()) cut = {static_cast<float>(floor), row.size};
  }
  // A winner outside the nucleus rules out everything behind it too, so a race or two replaces the sort.
  while (true) {
    const Entry winner = winner_ahead(race, cut);
    if (!has_nucleus || winner.column == best.column) return winner.column;
    if (nucleus < 0) nucleus = sampling.top_p * mass(top_k_cut);
    if (mass(winner) < nucleus) return winner.column;
    cut = winner;
  }
}

double log_normaliser(Row row) {
  const float best = largest(row.values, row.size);
  if (!std::isfinite(best)) return best;
  return best +
         std::log(std::ldexp(static_cast<double>(mass_ahead(row.values, row.size, best, 1, kNoCut)), -kMassBits));
}

void keep(float* values, int size, const uint32_t* bits) {
  keep_whole_words(values, size / 32, bits);
  for (int i = size / 32 * 32; i < size; ++i) {
    if (!((bits[i / 32] >> (i % 32)) & 1)) values[i] = -kInfinity;
  }
}

}  // namespace unspool::choose
