// Moves the integers and scales of GGUF's common block types into panels.
#include <stdexcept>

#include "pack/pack.h"

namespace unspool {
namespace {

struct BlockSize {
  int bytes, columns;
};

BlockSize block_size(Format format) {
  constexpr BlockSize kSizes[] = {{18, 32}, {22, 32}, {144, 256}, {176, 256}, {210, 256}};
  if (format < Format::kQ4_0) throw std::invalid_argument("not one of GGUF's formats");
  return kSizes[static_cast<int>(format) - static_cast<int>(Format::kQ4_0)];
}

// One row's part of a stripe's header.
struct Header {
  uint8_t* data;
  const Place& place;

  void put_half(int index, const uint8_t* half) const {
    std::memcpy(data + (index * kPanel + place.lane) * 2, half, 2);
  }
  void put_byte(int index, uint8_t byte) const {
    data[64 * (1 + place.in_stripe) + index * kPanel + place.lane] = byte;
  }
};

// Q4_0 and Q5_0: a scale; with 5 bits, the 32 top bits; then 16 bytes whose low halves are the first 16 codes.
void read_small_block(const uint8_t* block, int bits, int span, const Header& header, uint8_t* codes) {
  const uint32_t tops = bits == 5 ? read<uint32_t>(block + 2) : 0;
  const uint8_t* lows = block + (bits == 5 ? 6 : 2);
  header.put_half(span, block);
  for (int i = 0; i < 32; ++i) codes[32 * span + i] = (lows[i % 16] >> i / 16 * 4 & 15) | (tops >> i & 1) << 4;
}

// Q4_K and Q5_K: two units; eight scales and minimums of 6 bits in 12 bytes; with 5 bits, 32 bytes that hold a top bit
// for each span; then 32 bytes a group, whose low halves are its first span.
void read_affine_group(const uint8_t* block, int bits, int group, const Header& header, uint8_t* codes) {
  const uint8_t *sixes = block + 4, *tops = block + 16, *lows = block + (bits == 5 ? 48 : 16) + 32 * group;
  for (int kind = 0; kind < 2; ++kind) {
    header.put_half(kind, block + 2 * kind);
    for (int span = 0; span < 2; ++span) {
      const int number = 2 * group + span, first_four = sixes[4 * kind + number % 4];
      const int last_four = (sixes[8 + number % 4] >> 4 * kind & 15) | first_four >> 6 << 4;
      header.put_byte(2 * span + kind, number < 4 ? first_four & 63 : last_four);
    }
  }
  for (int i = 0; i < kGroup; ++i) {
    const int top = bits == 5 ? tops[i % 32] >> (2 * group + i / 32) & 1 : 0;
    codes[i] = (lows[i % 32] >> i / 32 * 4 & 15) | top << 4;
  }
}

// Q6_K: for each two groups, 64 bytes of low halves; for each two groups, 32 bytes of top pairs; 16 scales; a unit.
void read_six_bit_group(const uint8_t* block, int group, const Header& header, uint8_t* codes) {
  const uint8_t *lows = block + group / 2 * 64, *tops = block + 128 + group / 2 * 32;
  const int shift = group % 2 * 4;
  header.put_half(0, block + 208);
  for (int span = 0; span < 4; ++span) header.put_byte(span, block[192 + 4 * group + span]);
  for (int i = 0; i < kGroup; ++i) codes[i] = (lows[i] >> shift & 15) | (tops[i % 32] >> (shift + i / 32 * 2) & 3) << 4;
}

}  // namespace

int gguf_columns(Format format, size_t row_bytes) {
  const BlockSize size = block_size(format);
  if (row_bytes % size.bytes) throw std::invalid_argument("a row must be whole blocks");
  return static_cast<int>(row_bytes / size.bytes * size.columns);
}

void pack_gguf(Format format, const uint8_t* source, int rows, size_t row_bytes, uint8_t* packed) {
  const BlockSize size = block_size(format);
  const int columns = gguf_columns(format, row_bytes), bits = layout_of(format).bits;
  const size_t stride = panel_bytes(format, columns);
  std::memset(packed, 0, packed_bytes(format, rows, columns));
  for (int row = 0; row < rows; ++row, source += row_bytes) {
    for (int start = 0; start < columns; start += kGroup) {
      const Place place(format, stride, row, start / kGroup);
      const Header header{packed + place.header, place};
      const uint8_t* block = source + start / size.columns * size.bytes;
      uint8_t codes[kGroup] = {};
      if (size.columns == 32) {
        read_small_block(block, bits, 0, header, codes);
        if (start + 32 < columns) read_small_block(block + size.bytes, bits, 1, header, codes);
      } else if (format == Format::kQ6_K) {
        read_six_bit_group(block, place.in_stripe, header, codes);
      } else {
        read_affine_group(block, bits, place.in_stripe, header, codes);
      }
      put_codes(bits, codes, packed + place.quads);
    }
  }
}

}  // namespace unspool
