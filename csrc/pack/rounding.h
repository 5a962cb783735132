// Chooses the codes and scales of rotated weights.
#pragma once

#include <array>

#include "pack/feedback.h"

namespace unspool {

// Chooses a row's 8-bit codes, and returns their scale.
float round_to_bytes(const float* row, int columns, uint8_t* codes);

// Narrower formats round this many rows side by side.
constexpr int kRoundedRows = 64;
template <class T>
using Lanes = std::array<T, kRoundedRows>;

// Chooses some rows' 8-bit codes again, so that each makes up for the errors of those before it. `weights` are in units
// of each row's scale, and `codes` come from `round_to_bytes`, less 128.
void improve_bytes(std::vector<Lanes<float>>& weights, std::vector<Lanes<float>>& codes, const Feedback& feedback);

struct RoundedGroup {
  Lanes<uint16_t> scales;  // As bfloat16.
  uint8_t codes[kRoundedRows][kGroup];
};

// Rounds one group of `columns`, and leaves its errors there for the later groups to make up for.
RoundedGroup round_group(Format format, Lanes<float>* columns, int group, const Feedback* feedback);

}  // namespace unspool
