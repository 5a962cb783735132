// Rounding to the nearest code, and with error feedback (GPTQ, in the LDL form of Chee et al., 2023).
#include "pack/rounding.h"

#include <algorithm>
#include <cmath>

#include "kernels/dispatch.h"
#include "pack/panel.h"

namespace unspool {
namespace {

// The largest magnitude. As integers, NaN ranks above every number.
float peak_of(const float* values, int size) {
  int32_t peak = 0;
  for (int i = 0; i < size; ++i) peak = std::max(peak, read<int32_t>(values + i) & 0x7fffffff);
  return read<float>(&peak);
}

float nearest(float x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// The magnitude that becomes code 127: the peak, or more where a pair or a strand would pass its limit.
float reach_of(const float* row, int columns, float peak) {
  const float inverse = 1 / peak;
  float pair = 0, energy = 0;
  for (const float* run = row; run < row + columns; run += 16) {
    float strands[2] = {};
    for (int i = 0; i < 16; i += 2) {
      const float a = run[i] * inverse, b = run[i + 1] * inverse;
      pair = std::max(pair, a + b);
      strands[i / 2 % 2] += a * a + b * b;
    }
    energy = std::max({energy, strands[0], strands[1]});
  }
  return peak * std::max({1.0f, pair * (127 / (kPairSum - 0.5f)), std::sqrt(energy) * (127 / kStrandLength)});
}

// The index of the nearest level, for each half unit of the code book from -64 to 64.
constexpr auto kNearestLevel = [] {
  std::array<uint8_t, 256> table{};
  for (int halves = 0, index = 0; halves < 256; ++halves) {
    while (index < 15 && halves >= kLevels[index] + kLevels[index + 1]) ++index;
    table[halves] = static_cast<uint8_t>(index);
  }
  return table;
}();

// The levels that a group's peak may become. Each is tried, and the one with the least error wins.
constexpr float kInt4Reaches[] = {-63, 57, -54, 67, -72, 50, -59, 62};
constexpr float kInt6Reaches[] = {-32, -32.6f, -31.4f, -30.7f, 31.3f, -33.3f, 30.5f, -30};

// Replaces values, in units of the scale, by their nearest levels.
void round_lanes(Format format, Lanes<float>& values, Lanes<uint8_t>& codes) {
  const auto within = [](float x, float low, float high) { return std::min(high, std::max(low, x)); };  // NaN too.
  Lanes<int32_t> places;
  if (format == Format::kInt6) {
    for (int i = 0; i < kRoundedRows; ++i) values[i] = within(nearest(values[i]), -32, 31);
    for (int i = 0; i < kRoundedRows; ++i) codes[i] = static_cast<uint8_t>(static_cast<int>(values[i]) + 32);
    return;
  }
  for (int i = 0; i < kRoundedRows; ++i) places[i] = static_cast<int>(within(2 * values[i] + 128, 0, 255));
  for (int i = 0; i < kRoundedRows; ++i) codes[i] = kNearestLevel[places[i]], places[i] = kLevels[codes[i]];
  for (int i = 0; i < kRoundedRows; ++i) values[i] = static_cast<float>(places[i] - 64);
}

// targets[i] += the errors of some earlier columns, times what column `first` + i owes to each.
void feed_back(const Feedback& feedback, int first, int count, int from, int steps, const Lanes<float>* errors,
               Lanes<float>* targets) {
  const float* factors = feedback.row(first) + from % feedback.block;
  usable_families()[0].kernels->add_product({count, steps, kRoundedRows, factors, errors->data(), targets->data(),
                                             size_t(feedback.block), kRoundedRows, kRoundedRows});
}

// One way to round a group.
struct Trial {
  Lanes<uint16_t> scales;
  Lanes<float> losses{};
  Lanes<uint8_t> codes[kGroup];
  alignas(64) Lanes<float> errors[kGroup];

  Trial(Format format, const Lanes<float>* weights, const Lanes<float>* targets, const Lanes<float>& peaks, float reach,
        const Feedback* feedback, int start) {
    Lanes<float> steps, inverses;
    for (int i = 0; i < kRoundedRows; ++i) {
      scales[i] = std::abs(peaks[i]) < 1e-30f ? 0 : to_bfloat(peaks[i] / reach);
      steps[i] = from_bfloat(scales[i]);
      inverses[i] = scales[i] ? 1 / steps[i] : 0;
    }
    for (int column = 0; column < kGroup; ++column) {
      Lanes<float> wanted = targets[column], levels;
      if (feedback) feed_back(*feedback, start + column, 1, start, column, errors, &wanted);
      for (int i = 0; i < kRoundedRows; ++i) levels[i] = wanted[i] *= inverses[i];
      round_lanes(format, levels, codes[column]);
      const float cost = (feedback ? feedback->cost(start + column) : 1) / (reach * reach);
      for (int i = 0; i < kRoundedRows; ++i) {
        losses[i] += cost * (wanted[i] - levels[i]) * (wanted[i] - levels[i]);
        errors[column][i] = weights[column][i] - levels[i] * steps[i];
      }
    }
  }
};

}  // namespace

float round_to_bytes(const float* row, int columns, uint8_t* codes) {
  const float peak = peak_of(row, columns);
  std::fill_n(codes, columns, uint8_t{128});
  if (!std::isfinite(peak)) return NAN;
  if (peak < 1e-30f) return 0;
  const float reach = reach_of(row, columns, peak), inverse = 127 / reach;
  for (int i = 0; i < columns; ++i) codes[i] = static_cast<uint8_t>(static_cast<int>(nearest(row[i] * inverse)) + 128);
  return reach / 127;
}

void improve_bytes(std::vector<Lanes<float>>& weights, std::vector<Lanes<float>>& codes, const Feedback& feedback) {
  for (int column = 0; column < feedback.columns; ++column) {
    const int earlier = column % feedback.block, strand = column / 16 * 16 + (column & 2);
    Lanes<float> wanted = weights[column], energies{};
    feed_back(feedback, column, 1, column - earlier, earlier, &weights[column - earlier], &wanted);
    for (int member = 0; member < 8; ++member) {
      const int other = strand + member / 2 * 4 + member % 2;
      for (int i = 0; other != column && i < kRoundedRows; ++i) energies[i] += codes[other][i] * codes[other][i];
    }
    // The plain codes keep to the limits on pairs and strands, so one stays wherever a better one would not.
    for (int i = 0; i < kRoundedRows; ++i) {
      const float code = nearest(wanted[i]);
      const bool fits = std::abs(code) <= 127 && code + codes[column ^ 1][i] <= kPairSum;
      if (fits && energies[i] + code * code <= 181 * 181) codes[column][i] = code;
      weights[column][i] -= codes[column][i];  // From here on, it holds the error.
    }
  }
}

RoundedGroup round_group(Format format, Lanes<float>* columns, int group, const Feedback* feedback) {
  const int start = group * kGroup;
  Lanes<float> weights[kGroup], targets[kGroup], peaks{}, least_losses;
  std::copy_n(columns + start, kGroup, weights);
  std::copy_n(columns + start, kGroup, targets);
  if (const int earlier = feedback ? start % feedback->block : 0) {
    feed_back(*feedback, start, kGroup, start - earlier, earlier, columns + start - earlier, targets);
  }
  // The rotation has spread a NaN over its whole group, so it becomes the peak, and then the scale.
  for (const Lanes<float>& column : targets) {
    for (int i = 0; i < kRoundedRows; ++i) peaks[i] = std::abs(column[i]) <= std::abs(peaks[i]) ? peaks[i] : column[i];
  }

  RoundedGroup best;
  const auto& reaches = format == Format::kInt4 ? kInt4Reaches : kInt6Reaches;
  for (const float& reach : reaches) {
    const Trial trial(format, weights, targets, peaks, reach, feedback, start);
    for (int i = 0; i < kRoundedRows; ++i) {
      if (&reach != reaches && !(trial.losses[i] < least_losses[i])) continue;
      least_losses[i] = trial.losses[i];
      best.scales[i] = std::isfinite(peaks[i]) ? trial.scales[i] : to_bfloat(NAN);
      for (int column = 0; column < kGroup; ++column) {
        best.codes[i][column] = trial.codes[column][i];
        columns[start + column][i] = trial.errors[column][i];
      }
    }
  }
  return best;
}

}  // namespace unspool
