// Writes and reads single rows of panels.
#include "pack/panel.h"

#include <cmath>
#include <iterator>
#include <stdexcept>

#include "memory.h"

namespace unspool {
namespace {

size_t group_bytes(const Layout& layout) { return layout.bits * kGroup * kPanel / 8; }

// Calls body(line, shift, first, count) for each piece of a quad's codes: `count` bits, from bit `first` of the code,
// lie in that line from bit `shift`.
template <class Body>
void each_piece(int bits, int quad, const Body& body) {
  const int run = quad / 4, index = quad % 4;
  if (bits == 8) return body(quad, 0, 0, 8);
  if (bits == 6 && index < 3) return body(3 * run + index, 0, 0, 6);
  for (int line = 0; bits == 6 && line < 3; ++line) body(3 * run + line, 6, 2 * line, 2);
  if (bits < 6) body(quad / 2, quad % 2 * 4, 0, 4);
  if (bits == 5) body(8 + quad / 8, quad % 8, 4, 1);
}

uint32_t low_bits(uint32_t bytes, int count) { return bytes & 0x01010101u * ((1u << count) - 1); }

void get_codes(int bits, const uint8_t* quads, uint8_t* codes) {
  for (int quad = 0; quad < kGroup / 4; ++quad) {
    uint32_t four = 0;
    each_piece(bits, quad, [&](int line, int shift, int first, int count) {
      four |= low_bits(read<uint32_t>(quads + 64 * line) >> shift, count) << first;
    });
    write(codes + 4 * quad, four);
  }
}

float from_half(uint16_t bits) {
  const uint32_t shifted = uint32_t{bits & 0x7fffu} << 13;
  const float magnitude = shifted >= 0x0f800000 ? NAN : read<float>(&shifted) * 0x1p112f;
  return bits & 0x8000 ? -magnitude : magnitude;
}

// A span's scale and minimum.
std::pair<float, float> factors_of(Format format, const uint8_t* data, const Place& place, int span) {
  const uint8_t* header = data + place.header;
  const auto word = [&](int index) { return read<uint16_t>(header + (index * kPanel + place.lane) * 2); };
  const auto byte = [&](int index) {
    return static_cast<float>(read<int8_t>(header + 64 * (1 + place.in_stripe) + index * kPanel + place.lane));
  };
  switch (format) {
    case Format::kInt8:
      return {read<float>(header + place.lane * 4), 0};
    case Format::kQ4_0:
    case Format::kQ5_0:
      return {from_half(word(span)), from_half(word(span)) * static_cast<float>(1 << (layout_of(format).bits - 1))};
    case Format::kQ4_K:
    case Format::kQ5_K:
      return {from_half(word(0)) * byte(2 * span), from_half(word(1)) * byte(2 * span + 1)};
    case Format::kQ6_K:
      return {from_half(word(0)) * byte(span), 0};
    default:
      return {from_bfloat(word(place.in_stripe)), 0};
  }
}

}  // namespace

Format format_named(const std::string& name) {
  constexpr const char* kNames[] = {"float32", "bfloat16", "int8", "int6", "int4",
                                    "Q4_0",    "Q5_0",     "Q4_K", "Q5_K", "Q6_K"};
  for (size_t index = 0; index < std::size(kNames); ++index) {
    if (name == kNames[index]) return static_cast<Format>(index);
  }
  throw std::invalid_argument("unknown weight format " + name);
}

size_t panel_bytes(Format format, int columns) {
  const Layout& layout = layout_of(format);
  const size_t groups = count_of(columns, kGroup);
  return count_of(groups, layout.stripe_groups) * layout.header_bytes + groups * group_bytes(layout);
}

size_t packed_bytes(Format format, int rows, int columns) {
  return count_of(rows, kPanel) * panel_bytes(format, columns);
}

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

Place::Place(Format format, size_t panel_bytes, int row, int group) : lane(row % kPanel) {
  const Layout& layout = layout_of(format);
  const size_t stripe_bytes = layout.header_bytes + layout.stripe_groups * group_bytes(layout);
  in_stripe = group % layout.stripe_groups;
  header = row / kPanel * panel_bytes + group / layout.stripe_groups * stripe_bytes;
  quads = header + layout.header_bytes + in_stripe * group_bytes(layout) + lane * 4;
}

void put_codes(int bits, const uint8_t* codes, uint8_t* quads) {
  for (int quad = 0; quad < kGroup / 4; ++quad) {
    each_piece(bits, quad, [&](int line, int shift, int first, int count) {
      const uint32_t piece = low_bits(read<uint32_t>(codes + 4 * quad) >> first, count) << shift;
      write(quads + 64 * line, read<uint32_t>(quads + 64 * line) | piece);
    });
  }
}

void unpack_row(const Matrix& matrix, int row, int begin, int end, float* output) {
  if (!quantised(matrix.format)) {
    const uint8_t* panel = matrix.data + row / kPanel * matrix.panel_bytes;
    for (size_t i = begin, lane = row % kPanel; i < size_t(end); ++i) {
      *output++ = matrix.format == Format::kFloat32 ? read<float>(panel + (i * kPanel + lane) * 4)
                                                    : from_bfloat(read<uint16_t>(panel + (i * kPanel + lane) * 2));
    }
    return;
  }
  const Layout& layout = layout_of(matrix.format);
  for (int start = begin; start < end; start += kGroup) {
    const Place place(matrix.format, matrix.panel_bytes, row, start / kGroup);
    uint8_t codes[kGroup];
    get_codes(layout.bits, matrix.data + place.quads, codes);
    for (int first = 0; first < kGroup; first += layout.span) {
      const auto [scale, minimum] = factors_of(matrix.format, matrix.data, place, first / layout.span);
      for (int i = first; i < first + layout.span; ++i) {
        const int code = matrix.format == Format::kInt4 ? kLevels[codes[i]] : codes[i];
        output[start - begin + i] = scale * static_cast<float>(code - layout.offset) - minimum;
      }
    }
  }
  if (rotated(matrix.format)) rotate(output, end - begin);
  for (int i = begin; matrix.scale && i < end; ++i) output[i - begin] *= matrix.scale[i];
}

}  // namespace unspool
