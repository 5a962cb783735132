// Where a weight lies in a panel. kernels/api.h describes the layouts.
#pragma once

#include <cstring>
#include <string>

#include "kernels/api.h"

namespace unspool {

template <class T>
T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline uint16_t to_bfloat(float x) { return static_cast<uint16_t>(read<uint32_t>(&x) >> 16); }

inline float from_bfloat(uint16_t bits) {
  const uint32_t wide = uint32_t{bits} << 16;
  return read<float>(&wide);
}

Format format_named(const std::string& name);
inline const Layout& layout_of(Format format) { return kLayouts[static_cast<int>(format)]; }
inline bool quantised(Format format) { return format >= Format::kInt8; }
inline bool rotated(Format format) { return quantised(format) && format < Format::kQ4_0; }
size_t panel_bytes(Format format, int columns);
size_t packed_bytes(Format format, int rows, int columns);

// Multiplies each group by the Hadamard matrix. Doing so twice multiplies by 64.
void rotate(float* values, int size);

// One group of one row of a quantised matrix.
struct Place {
  Place(Format format, size_t panel_bytes, int row, int group);

  size_t header, quads;  // From the start of the matrix. `quads` is the row's own four bytes of the first line.
  int lane, in_stripe;
};

// Sets a group's codes, whose bits must be clear.
void put_codes(int bits, const uint8_t* codes, uint8_t* quads);
// Writes the weights that a row stands for, from one column to before another. Both are multiples of kGroup.
void unpack_row(const Matrix& matrix, int row, int begin, int end, float* output);

}  // namespace unspool
