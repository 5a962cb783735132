// Rotates and rounds float matrices, and lays them out in panels.
#include "pack/pack.h"

#include <algorithm>
#include <vector>

#include "memory.h"
#include "pack/rounding.h"

namespace unspool {
namespace {

void pack_floats(Format format, const float* source, int rows, int columns, uint8_t* packed) {
  for (int row = 0; row < rows; ++row, source += columns) {
    uint8_t* panel = packed + row / kPanel * panel_bytes(format, columns);
    for (size_t i = 0, lane = row % kPanel; i < size_t(columns); ++i) {
      format == Format::kFloat32 ? write(panel + (i * kPanel + lane) * 4, source[i])
                                 : write(panel + (i * kPanel + lane) * 2, to_bfloat(source[i]));
    }
  }
}

void rotate_row(const float* source, int columns, std::vector<float>& values) {
  for (int i = 0; i < columns; ++i) values[i] = source[i] * (1.0f / kGroup);
  std::fill(values.begin() + columns, values.end(), 0.0f);
  rotate(values.data(), static_cast<int>(values.size()));
}

void pack_int8(const float* source, int rows, int columns, const Feedback* feedback, uint8_t* packed) {
  const int width = padded(columns, kGroup);
  const auto place_of = [&](int row) { return Place(Format::kInt8, panel_bytes(Format::kInt8, width), row, 0); };
  std::vector<float> values(width);
  std::vector<uint8_t> codes(width);
  std::vector<Lanes<float>> weights(feedback ? width : 0), levels(weights.size());
  const auto put = [&](int row) {
    uint8_t* quads = packed + place_of(row).quads;
    for (size_t i = 0; i < size_t(width); i += 4) std::memcpy(quads + i * kPanel, &codes[i], 4);
  };
  for (int row = 0; row < rows; ++row, source += columns) {
    rotate_row(source, columns, values);
    const float scale = round_to_bytes(values.data(), width, codes.data());
    write(packed + place_of(row).header + place_of(row).lane * 4, scale);
    put(row);
    if (!feedback) continue;
    const int lane = row % kRoundedRows;
    for (int i = 0; i < width; ++i) {
      weights[i][lane] = scale > 0 ? values[i] / scale : 0;
      levels[i][lane] = static_cast<float>(codes[i] - 128);
    }
    if (lane + 1 < kRoundedRows && row + 1 < rows) continue;
    improve_bytes(weights, levels, *feedback);
    for (int each = 0; each <= lane; ++each) {
      for (int i = 0; i < width; ++i) codes[i] = static_cast<uint8_t>(levels[i][each] + 128);
      put(row - lane + each);
    }
  }
}

void pack_narrow(Format format, const float* source, int rows, int columns, const Feedback* feedback, uint8_t* packed) {
  const int width = padded(columns, kGroup);
  std::vector<float> values(width);
  std::vector<Lanes<float>> weights(width);
  for (int first = 0; first < rows; first += kRoundedRows) {
    const int count = std::min(kRoundedRows, rows - first);
    std::fill(weights.begin(), weights.end(), Lanes<float>{});
    for (int lane = 0; lane < count; ++lane) {
      rotate_row(source + size_t(first + lane) * columns, columns, values);
      for (int i = 0; i < width; ++i) weights[i][lane] = values[i];
    }
    for (int group = 0; group < width / kGroup; ++group) {
      const RoundedGroup rounded = round_group(format, weights.data(), group, feedback);
      for (int lane = 0; lane < count; ++lane) {
        const Place place(format, panel_bytes(format, width), first + lane, group);
        write(packed + place.header + (place.in_stripe * kPanel + place.lane) * 2, rounded.scales[lane]);
        put_codes(layout_of(format).bits, rounded.codes[lane], packed + place.quads);
      }
    }
  }
}

}  // namespace

void pack(Format format, const float* source, int rows, int columns, const Feedback* feedback, uint8_t* packed) {
  std::memset(packed, 0, packed_bytes(format, rows, columns));
  if (!quantised(format)) return pack_floats(format, source, rows, columns, packed);
  if (format == Format::kInt8) return pack_int8(source, rows, columns, feedback, packed);
  pack_narrow(format, source, rows, columns, feedback, packed);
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
