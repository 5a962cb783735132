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

// Gives one run's start for Int8 codes, as `finish_block` would.
UNSPOOL_INLINE int32_t start_of_run(const int8_t* values) {
  uint32_t strands[2] = {};
  for (int i = 0; i < 16; ++i) strands[i / 2 % 2] -= 128 * values[i];
  return static_cast<int32_t>(strands[1] << 16 | (strands[0] & 0xffff));
}

UNSPOOL_INLINE Ints splat_start(const int8_t* start) { return splat_quad(start); }

// Adds each quad's dot product to the sums of its two strands, which `whole_sums` then joins.
UNSPOOL_INLINE Ints add_dot(Ints sums, Bytes unsigned_bytes, Bytes signed_bytes) {
#ifdef UNSPOOL_GCC
  Ints products;  // With intrinsics, GCC regroups the sums and spills their terms.
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
      : "+v"(sums), "=&v"(products)
      : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
#else
  return add_shorts(sums, pair_products(unsigned_bytes, signed_bytes));
#endif
}
UNSPOOL_INLINE Ints whole_sums(Ints sums) { return widen_pairs(sums); }

// One token's dot products with a run of a panel. The sums may wrap around on the way, but they end in range.
UNSPOOL_INLINE void sum_run(Ints (&sums)[kParts], const Bytes (&weights)[4][kParts], const Block& block, int run) {
  UNSPOOL_EACH_PART sums[part] = splat_quad(block.starts + run);
  UNSPOOL_UNROLL
  for (int index = 0; index < 4; ++index) {
    const Bytes input = splat_quad(block.values + 16 * run + 4 * index);
    UNSPOOL_EACH_PART { sums[part] = add_dot(sums[part], weights[index][part], input); }
  }
  UNSPOOL_EACH_PART sums[part] = widen_pairs(sums[part]);
}

// Gives the dot products of 8-bit codes over a group. A run's weights stay in registers while the tokens pass by.
template <class Codes, int Tokens, int Registers>
UNSPOOL_INLINE void sum_group(Ints (&result)[Tokens][Registers], const uint8_t* group, size_t panel_step,
                              const Block* block, Prefetcher& ahead) {
  constexpr int kStreams = Registers / kParts;
  UNSPOOL_UNROLL
  for (int run = 0; run < kGroup / 16; ++run) {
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
        asm volatile("" ::: "memory");
#endif
      }
      UNSPOOL_UNROLL
      for (int r = 0; r < Tokens; ++r) {
        Ints sums[kParts], *total = result[r] + c * kParts;
        sum_run(sums, weights, block[r], run);
        UNSPOOL_EACH_PART total[part] = run ? add_ints(total[part], sums[part]) : sums[part];
      }
#ifdef __GNUC__
      // Sixteen registers have room only for the weights.
      if constexpr (kLanes == 8 && Tokens * kStreams > 1) asm("" : "+m"(result));
#endif
    }
    ahead.advance(4);
  }
}

// Gives one panel's dot products of narrower codes over a span. Here the sums stay in registers, since each weight is
// unpacked once, and small codes let them run on for longer.
template <class Codes, int Tokens>
UNSPOOL_INLINE void sum_narrow(Ints (&result)[Tokens][kParts], const uint8_t* group, int span, const Block* block,
                               Prefetcher ahead) {
  constexpr int kRuns = Codes::kSpan / 16, kChainRuns = Codes::kChainRuns;
  Ints earlier[Tokens][kParts];
  UNSPOOL_UNROLL
  for (int done = 0; done < kRuns; done += kChainRuns) {
    const int first_run = span * kRuns + done;
    Ints sums[Tokens][kParts];
    UNSPOOL_EACH_CELL(Tokens, kParts) {
      sums[r][c] = Codes::kStarts ? splat_quad(block[r].starts + first_run) : splat_int(0);
      if (Codes::kStarts && kChainRuns == 2)
        sums[r][c] = add_shorts(sums[r][c], splat_quad(block[r].starts + first_run + 1));
    }
    UNSPOOL_UNROLL
    for (int quad = 0; quad < 4 * kChainRuns; ++quad) {
      Bytes weights[kParts];
      ahead.fetch(0);
      ahead.advance(1);
      UNSPOOL_EACH_PART weights[part] = Codes::quad(group + part * 4 * kLanes, first_run + quad / 4, quad % 4);
      UNSPOOL_UNROLL
      for (int r = 0; r < Tokens; ++r) {
        const Bytes input = splat_quad(block[r].values + 16 * first_run + 4 * quad);
        UNSPOOL_EACH_PART sums[r][part] = add_dot(sums[r][part], weights[part], input);
      }
      // Bytes that are read again cost less than the registers that would keep them.
      if constexpr (Tokens > 3) group = in_memory(group);
    }
    auto* kept = Tokens > 2 && kRuns > kChainRuns ? in_memory(earlier) : earlier;
    UNSPOOL_EACH_CELL(Tokens, kParts) {
      const Ints sum = done ? add_ints(kept[r][c], whole_sums(sums[r][c])) : whole_sums(sums[r][c]);
      (done + kChainRuns < kRuns ? kept : result)[r][c] = sum;
    }
  }
}

template <class Codes, int Tokens, int Registers>
UNSPOOL_INLINE void sum_span(Ints (&result)[Tokens][Registers], const uint8_t* group, int span, size_t panel_step,
                             const Block* block, Prefetcher& ahead) {
  if constexpr (Codes::kDotOffset == 128) {
    sum_group<Codes>(result, group, panel_step, block, ahead);
  } else {
    UNSPOOL_UNROLL
    for (int c = 0; c < Registers / kParts; ++c) {
      Ints sums[Tokens][kParts];
      sum_narrow<Codes>(sums, group + c * panel_step, span, block, {ahead.at + c * ahead.step, 0, ahead.pace});
      for (int r = 0; r < Tokens; ++r) UNSPOOL_EACH_PART result[r][c * kParts + part] = sums[r][part];
    }
  }
}
