// Integer dot products in 32 bits, for the families that have a `dot`.
#pragma once

constexpr bool kTwoStreams = false;

// Turns the sums that `starts` holds into starts.
UNSPOOL_INLINE void finish_block(Block& block, int offset) {
  for (int32_t& start : block.starts) start *= -offset;
}

// Gives one run's start for Int8 codes.
UNSPOOL_INLINE int32_t start_of_run(const int8_t* values) {
  int32_t sum = 0;
  for (int i = 0; i < 16; ++i) sum += values[i];
  return kUnsignedBytes ? -128 * sum : 0;
}

UNSPOOL_INLINE Ints splat_start(const int8_t* start) {
  int32_t value;
  memcpy(&value, start, sizeof value);
  return splat_int(value);
}

// Adds each quad's dot product to its sum. Without kUnsignedBytes, each unsigned byte counts 128 less.
UNSPOOL_INLINE Ints add_dot(Ints sums, Bytes unsigned_bytes, Bytes signed_bytes) {
  return dot<128>(sums, unsigned_bytes, signed_bytes);
}
UNSPOOL_INLINE Ints whole_sums(Ints sums) { return sums; }

// Gives the dot products over one span of a group.
template <class Codes, int Tokens, int Registers>
UNSPOOL_INLINE void sum_span(Ints (&result)[Tokens][Registers], const uint8_t* group, int span, size_t panel_step,
                             const Block* block, Prefetcher& ahead) {
  constexpr int kRuns = Codes::kSpan / 16;
  // A small tile splits its sums, so that no dot product waits for the one before. Integers add up in any order.
  constexpr int kChains = Tokens * Registers <= 2 ? 4 : Tokens * Registers <= 4 ? 2 : 1, kPanels = Registers / kParts;
  Ints sums[kChains][Tokens][Registers];
  UNSPOOL_EACH_CELL(Tokens, kPanels) {
    const Ints excess = splat_int(Codes::kStarts ? block[r].starts[span * kRuns] : 0);
    UNSPOOL_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      UNSPOOL_EACH_PART sums[chain][r][c * kParts + part] = chain ? splat_int(0) : excess;
    }
  }
  UNSPOOL_ROLLED
  for (int run = span * kRuns; run < (span + 1) * kRuns; ++run) {
    UNSPOOL_UNROLL
    for (int index = 0; index < 4; ++index) {
      Bytes weights[Registers];
      UNSPOOL_UNROLL
      for (int c = 0; c < kPanels; ++c) {
        ahead.fetch(c);
        UNSPOOL_EACH_PART weights[c * kParts + part] =
            Codes::quad(group + c * panel_step + part * 4 * kLanes, run, index);
      }
      ahead.advance(1);
      UNSPOOL_UNROLL
      for (int r = 0; r < Tokens; ++r) {
        const Bytes input = splat_quad(block[r].values + 16 * run + 4 * index);
        UNSPOOL_UNROLL
        for (int c = 0; c < kPanels; ++c) {
          UNSPOOL_EACH_PART {
            Ints& sum = sums[index % kChains][r][c * kParts + part];
            sum = dot<Codes::kDotOffset>(sum, weights[c * kParts + part], input);
          }
        }
      }
    }
  }
  UNSPOOL_EACH_CELL(Tokens, kPanels) {
    UNSPOOL_EACH_PART {
      Ints sum = sums[0][r][c * kParts + part];
      UNSPOOL_UNROLL
      for (int chain = 1; chain < kChains; ++chain) sum = add_ints(sum, sums[chain][r][c * kParts + part]);
      result[r][c * kParts + part] = sum;
    }
  }
}
