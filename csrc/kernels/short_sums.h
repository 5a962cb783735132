// Integer dot products for x86 without VNNI, which multiplies bytes into 16 bits. A strand is summed at that width, in
// little over half the instructions. The limits in api.h make that exact.
#pragma once

constexpr bool kTwoStreams = true;

// Sets each strand's start to -offset times the sum of its values, modulo 2^16.
UNSPOOL_INLINE void finish_block(Block& block, int offset) {
  const auto folded = [](__m256i x) { return _mm256_add_epi16(x, _mm256_shuffle_epi32(x, 0x4e)); };
  const auto two_runs = [&](int column) {
    const __m256i values = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(block.values + column));
    return folded(_mm256_maddubs_epi16(_mm256_set1_epi8(1), values));
  };
  const __m256i runs_0_2_1_3 = folded(_mm256_unpacklo_epi32(two_runs(0), two_runs(32)));
  const __m128i sums =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(runs_0_2_1_3), _mm256_extracti128_si256(runs_0_2_1_3, 1));
  const __m128i starts = _mm_mullo_epi16(sums, _mm_set1_epi16(static_cast<int16_t>(-offset)));
  memcpy(block.starts, &starts, sizeof block.starts);
}

// One token's dot products with a run of a panel. The sums may wrap around on the way, but they end in range.
template <bool Starts>
UNSPOOL_INLINE void sum_run(Ints (&sums)[kParts], const Bytes (&weights)[4][kParts], const Block& block, int run) {
  UNSPOOL_EACH_PART sums[part] = splat_quad(block.starts + run);
  UNSPOOL_UNROLL
  for (int index = 0; index < 4; ++index) {
    const Bytes input = splat_quad(block.values + 16 * run + 4 * index);
    UNSPOOL_EACH_PART {
      const Ints products = pair_products(weights[index][part], input);
      sums[part] = Starts || index ? add_shorts(sums[part], products) : products;
#ifdef UNSPOOL_GCC
      asm("" : "+v"(sums[part]));  // Or GCC regroups the sums and spills their terms.
#endif
    }
  }
  UNSPOOL_EACH_PART sums[part] = widen_pairs(sums[part]);
}

// Gives the dot products over one span of a group. A run's weights stay in registers while the tokens pass by.
template <class Codes, int Tokens, int Registers>
UNSPOOL_INLINE void sum_span(Ints (&result)[Tokens][Registers], const uint8_t* group, int span, size_t panel_step,
                             const Block* block, Prefetcher& ahead) {
  constexpr int kStreams = Registers / kParts, kRuns = Codes::kSpan / 16;
  UNSPOOL_UNROLL
  for (int done = 0; done < kRuns; ++done) {
    const int run = span * kRuns + done;
    UNSPOOL_UNROLL
    for (int c = 0; c < kStreams; ++c) {
      const uint8_t* stream = group + c * panel_step;
      Bytes weights[4][kParts];
      UNSPOOL_UNROLL
      for (int index = 0; index < 4; ++index) {
        ahead.fetch(c, index);
        UNSPOOL_EACH_PART weights[index][part] = Codes::quad(stream + part * 4 * kLanes, run, index);
#ifdef __GNUC__
        // Lines that are asked for out of order throw the CPU's own prefetcher off.
        if constexpr (Codes::kInOrder) asm volatile("" ::: "memory");
#endif
      }
      UNSPOOL_UNROLL
      for (int r = 0; r < Tokens; ++r) {
        Ints sums[kParts], *total = result[r] + c * kParts;
        sum_run<Codes::kStarts>(sums, weights, block[r], run);
        UNSPOOL_EACH_PART total[part] = done ? add_ints(total[part], sums[part]) : sums[part];
      }
#ifdef __GNUC__
      // Sixteen registers have room only for the weights.
      if constexpr (kLanes == 8 && Tokens * kStreams > 1) asm("" : "+m"(result));
#endif
    }
    ahead.advance(4);
  }
}
