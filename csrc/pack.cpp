// Quantisation and interleaving of weights. kernels/api.h describes the layouts.
#include "pack.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "memory.h"

namespace unspool {
namespace {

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

uint16_t to_bfloat(float x) { return static_cast<uint16_t>(read<uint32_t>(&x) >> 16); }

float from_bfloat(uint16_t bits) {
  const uint32_t wide = uint32_t{bits} << 16;
  return read<float>(&wide);
}

// Multiplies each group by the Hadamard matrix. Doing so twice multiplies by 64.
void rotate(float* values, int size) {
  for (float* group = values; group < values + size; group += kGroup) {
    // Six passes with the same strides, which the compiler can vectorise.
    float other[kGroup];
    const auto pass = [](const float* from, float* to) {
      for (int i = 0; i < kGroup / 2; ++i) {
        to[i] = from[2 * i] + from[2 * i + 1];
        to[i + kGroup / 2] = from[2 * i] - from[2 * i + 1];
      }
    };
    for (int twice = 0; twice < 3; ++twice) pass(group, other), pass(other, group);
  }
}

// The largest magnitude. As integers, NaN ranks above every number.
float peak_of(const float* values, int size) {
  int32_t peak = 0;
  for (int i = 0; i < size; ++i) peak = std::max(peak, read<int32_t>(values + i) & 0x7fffffff);
  return read<float>(&peak);
}

float nearest(float x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

size_t header_bytes(Format format, int columns) {
  return format == Format::kInt4 ? padded(size_t(columns) / kGroup * kPanel * 2, 64) : kPanel * 4;
}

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

// Chooses a row's 8-bit codes, and returns their scale.
float round_to_bytes(const float* row, int columns, uint8_t* codes) {
  const float peak = peak_of(row, columns);
  std::fill_n(codes, columns, uint8_t{128});
  if (!std::isfinite(peak)) return NAN;
  if (peak < 1e-30f) return 0;
  const float reach = reach_of(row, columns, peak), inverse = 127 / reach;
  for (int i = 0; i < columns; ++i) codes[i] = static_cast<uint8_t>(static_cast<int>(nearest(row[i] * inverse)) + 128);
  return reach / 127;
}

// The index of the level nearest to x, which is in the code book's units and within 128 of zero.
int nearest_level(float x) {
  static constexpr auto kNearest = [] {
    std::array<uint8_t, 512> table{};
    for (int halves = 0, index = 0; halves < 512; ++halves) {
      while (index < 15 && halves - 128 >= kLevels[index] + kLevels[index + 1]) ++index;
      table[halves] = static_cast<uint8_t>(index);
    }
    return table;
  }();
  return kNearest[static_cast<int>(2 * x + 256)];
}

// Chooses a group's 4-bit codes and returns their scale. The code book is lopsided, so the scale's sign matters too.
uint16_t round_to_levels(const float* group, uint8_t* codes) {
  const float peak = peak_of(group, kGroup);
  std::fill_n(codes, kGroup, uint8_t{0});
  if (!std::isfinite(peak)) return to_bfloat(NAN);
  if (peak < 1e-30f) return 0;
  float unit[kGroup], best_scale = 1.0f / 63, best_fit = 0;
  for (int i = 0; i < kGroup; ++i) unit[i] = group[i] / peak;
  for (float reach : {51.f, -54.f, 57.f, -60.f, 63.f, -66.f}) {
    float cross[4] = {};
    int energy = 0;
    for (int i = 0; i < kGroup; i += 4) {
      for (int j = 0; j < 4; ++j) {
        const int level = kLevels[nearest_level(unit[i + j] * reach)] - 64;
        cross[j] += unit[i + j] * static_cast<float>(level);
        energy += level * level;
      }
    }
    const float sum = cross[0] + cross[1] + cross[2] + cross[3], scale = sum / static_cast<float>(energy);
    if (sum * scale > best_fit) best_fit = sum * scale, best_scale = scale;
  }
  const uint16_t stored = to_bfloat(best_scale * peak * (1 + 0x1p-9f));
  const float inverse = 1 / from_bfloat(stored);
  for (int i = 0; i < kGroup; ++i) {
    codes[i] = static_cast<uint8_t>(nearest_level(std::clamp(group[i] * inverse, -127.0f, 127.0f)));
  }
  return stored;
}

// Writes one row's codes. `quads` points at the row's four bytes in the first quad.
void interleave(Format format, const uint8_t* codes, int columns, uint8_t* quads) {
  for (const uint8_t* run = codes; run < codes + columns; run += 16) {
    const auto quad = [&](int index) { return read<uint32_t>(run + 4 * index); };
    const auto put = [&](uint32_t bytes) { write(quads, bytes), quads += 64; };
    if (format == Format::kInt8) {
      for (int index = 0; index < 4; ++index) put(quad(index));

    } else {
      for (int index = 0; index < 4; index += 2) put(quad(index) | quad(index + 1) << 4);
    }
  }
}

// The inverse of `interleave`, for one column, without the offset.
int code_at(Format format, const uint8_t* quads, int column) {
  const size_t run = column / 16;
  const int index = column % 16 / 4;
  quads += column % 4;
  if (format == Format::kInt8) return quads[(4 * run + index) * 64] - 128;
  return kLevels[quads[(2 * run + index / 2) * 64] >> index % 2 * 4 & 15] - 64;
}

}  // namespace

Format format_named(const std::string& name) {
  if (name == "float32") return Format::kFloat32;
  if (name == "bfloat16") return Format::kBfloat16;
  if (name == "int8") return Format::kInt8;
  if (name == "int4") return Format::kInt4;
  throw std::invalid_argument("unknown weight format " + name);
}

size_t panel_bytes(Format format, int columns) {
  constexpr size_t kBits[] = {32, 16, 8, 4};
  columns = padded(columns, kGroup);
  return (quantised(format) ? header_bytes(format, columns) : 0) +
         kBits[static_cast<int>(format)] * columns * kPanel / 8;
}

size_t packed_bytes(Format format, int rows, int columns) {
  return count_of(rows, kPanel) * panel_bytes(format, columns);
}

void pack(Format format, const float* source, int rows, int columns, uint8_t* packed) {
  const int width = padded(columns, kGroup);
  std::vector<float> values(width);
  std::vector<uint8_t> codes(width);
  std::memset(packed, 0, packed_bytes(format, rows, columns));
  for (int row = 0; row < rows; ++row, source += columns) {
    uint8_t* panel = packed + row / kPanel * panel_bytes(format, columns);
    const size_t lane = row % kPanel;
    if (!quantised(format)) {
      for (size_t i = 0; i < size_t(columns); ++i) {
        format == Format::kFloat32 ? write(panel + (i * kPanel + lane) * 4, source[i])
                                   : write(panel + (i * kPanel + lane) * 2, to_bfloat(source[i]));
      }
      continue;
    }
    for (int i = 0; i < columns; ++i) values[i] = source[i] * (1.0f / kGroup);
    std::fill(values.begin() + columns, values.end(), 0.0f);
    rotate(values.data(), width);
    if (format == Format::kInt4) {
      for (int i = 0; i < width; i += kGroup) {
        write(panel + (i / kGroup * kPanel + lane) * 2, round_to_levels(&values[i], &codes[i]));
      }
    } else {
      write(panel + lane * 4, round_to_bytes(values.data(), width, codes.data()));
    }
    interleave(format, codes.data(), width, panel + header_bytes(format, width) + lane * 4);
  }
}

void unpack_row(const Matrix& matrix, int row, int begin, int end, float* output) {
  const uint8_t* panel = matrix.data + row / kPanel * matrix.panel_bytes;
  const size_t lane = row % kPanel;
  if (!quantised(matrix.format)) {
    for (size_t i = begin; i < size_t(end); ++i) {
      *output++ = matrix.format == Format::kFloat32 ? read<float>(panel + (i * kPanel + lane) * 4)
                                                    : from_bfloat(read<uint16_t>(panel + (i * kPanel + lane) * 2));
    }
    return;
  }
  const uint8_t* quads = panel + header_bytes(matrix.format, matrix.columns) + lane * 4;
  for (int start = begin; start < end; start += kGroup) {
    const float scale = matrix.format == Format::kInt4
                            ? from_bfloat(read<uint16_t>(panel + (start / kGroup * kPanel + lane) * 2))
                            : read<float>(panel + lane * 4);
    for (int i = start; i < start + kGroup; ++i) {
      output[i - begin] = scale * static_cast<float>(code_at(matrix.format, quads, i));
    }
  }
  rotate(output, end - begin);
  for (int i = begin; matrix.scale && i < end; ++i) output[i - begin] *= matrix.scale[i];
}

uint64_t checksum(const uint8_t* data, size_t size) {
  // Every step is invertible, so a change to any one word changes the result.
  const auto mix = [](uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15;
    return state << 29 | state >> 35;
  };
  uint64_t lanes[8] = {1, 2, 3, 4, 5, 6, 7, 8}, sum = size;
  size_t at = 0;
  for (; at + 64 <= size; at += 64) {
    for (int lane = 0; lane < 8; ++lane) lanes[lane] = mix(lanes[lane], read<uint64_t>(data + at + 8 * lane));
  }
  for (; at < size; ++at) sum = mix(sum, data[at]);
  for (uint64_t lane : lanes) sum = mix(sum, lane);
  return sum;
}

}  // namespace unspool
