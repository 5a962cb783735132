// Matrix products. Each output is one lane's sum over the columns in order, whatever the tile that computes it.
#pragma once

// The part of a product that fits in registers.
struct Tile {
  int panel, token;
  int apart;           // From one of its panels to the next: 1, unless they are paired.
  size_t output_step;  // Likewise, in the output.
  // How many passes over these panels there are, and which this is. They share out the fetching of the next panels, so
  // that memory stays busy all the while.
  int pass = 0, passes = 1;
};

// What to prefetch for a tile's first panel, at some bytes into it. The others' lines are as far apart as they are.
template <int Panels, bool Narrow = false>
UNSPOOL_INLINE uintptr_t ahead_of(const Matrix& matrix, const Tile& tile, size_t done) {
  constexpr size_t kLookAhead = Panels == 1 ? 8192 : !kTwoStreams ? 3072 : Narrow ? 2048 : 1024;
  const uintptr_t start = address(matrix.data + tile.panel * matrix.panel_bytes);
  if (tile.passes > 1) {
    return start + Panels * matrix.panel_bytes + (tile.pass * matrix.panel_bytes + done) / tile.passes;
  }
  // Near its end, a panel hands over to the one that takes its place in the next tile.
  const bool hands_over = tile.apart == 1 && done + kLookAhead >= matrix.panel_bytes;
  return start + done + kLookAhead + (hands_over ? (Panels - 1) * matrix.panel_bytes : 0);
}

template <int Tokens, int Panels>
UNSPOOL_INLINE void deliver(const Product& product, const Tile& tile, Vector (&values)[Tokens][Panels]) {
  const size_t stride = product.output_stride, step = kTwoStreams ? tile.output_step : kPanel;
  float* output = product.output + tile.token * stride + (tile.panel - product.first_panel) * kPanel;
  if (const float* bias = product.matrix->bias) {
    UNSPOOL_EACH_CELL(Tokens, Panels)
    values[r][c] = values[r][c] + Vector::at(bias + (tile.panel + c * tile.apart) * kPanel);
  }
  if (product.scale != 1) {
    UNSPOOL_EACH_CELL(Tokens, Panels) values[r][c] = values[r][c] * product.scale;
  }
  if (product.accumulate) {
    UNSPOOL_EACH_CELL(Tokens, Panels) values[r][c] = values[r][c] + Vector::at(output + r * stride + c * step);
  }
  UNSPOOL_EACH_CELL(Tokens, Panels) values[r][c].put(output + r * stride + c * step);
}

template <int Tokens, int Panels>
UNSPOOL_OUTLINE void int8_tile(const Product& product, const Tile& tile) {
  const Matrix& matrix = *product.matrix;
  const size_t stride = product.input.stride, panel_step = tile.apart * matrix.panel_bytes;
  const uint8_t *header = matrix.data + tile.panel * matrix.panel_bytes, *end = header + matrix.panel_bytes;
  const Block* block = static_cast<const Block*>(product.input.data) + tile.token;
  Prefetcher ahead{ahead_of<Panels>(matrix, tile, 0), panel_step, size_t(63 + tile.passes) / tile.passes};

  Vector totals[Tokens][Panels];
  UNSPOOL_EACH_CELL(Tokens, Panels) totals[r][c] = 0.0f;
  size_t at = 0;
  for (const uint8_t* group = header + 64; group < end; group += kGroup * kPanel, at += stride) {
#ifdef __GNUC__
    // The totals of a large tile belong in memory. Left to itself, the compiler shuffles them among the sums.
    if constexpr (Tokens * Panels > 4) asm("" : "+m"(totals));
#endif
    if (Panels > 1 && tile.passes == 1) ahead.at = ahead_of<Panels>(matrix, tile, group - header);
    Ints sums[Tokens][Panels * kParts];
    sum_span<Int8>(sums, group, 0, panel_step, block + at, ahead);
    UNSPOOL_EACH_CELL(Tokens, Panels)
    totals[r][c] = fused(as_vector(sums[r] + c * kParts), block[at + r].scales[0], totals[r][c]);
  }
  Vector values[Tokens][Panels];
  UNSPOOL_EACH_CELL(Tokens, Panels)
  values[r][c] = totals[r][c] * Vector::at(reinterpret_cast<const float*>(header + c * panel_step));
  deliver(product, tile, values);
}

// Adds the products of one span of a group to the totals of some tokens. Those are [token][Panels].
template <class Codes, int Tokens, int Together, int Panels>
UNSPOOL_INLINE void add_span(const uint8_t* group, int span, size_t panel_step, const Factors* factors,
                             const Block* block, Vector* totals, Prefetcher ahead) {
  const int half = span * Codes::kSpan / 32;
  Ints sums[Tokens][Together * kParts];
  sum_span<Codes>(sums, group, span, panel_step, block, ahead);
  if constexpr (kTwoStreams && Tokens > 1) totals = in_memory(totals);
  UNSPOOL_EACH_CELL(Tokens, Together) {
    Vector& total = totals[r * Panels + c];
    total = fused(as_vector(sums[r] + c * kParts) * factors[c].scales[span], block[r].scales[half], total);
    if constexpr (Codes::kMinimums) total = fused(factors[c].minimums[half], block[r].masses[half], total);
  }
}

template <class Codes, int Tokens, int Panels>
UNSPOOL_INLINE void add_group(const uint8_t* group, size_t panel_step, const Factors* factors, const Block* block,
                              Vector* totals, Prefetcher& ahead) {
  constexpr int kSpans = kGroup / Codes::kSpan;
  if constexpr (kTwoStreams && Tokens > 1) {
    // Short sums have registers for one span of one panel. The loops stay rolled, or the compiler mixes their turns.
    for (int c = 0; c < rolled(Panels); ++c) {
      Prefetcher own{ahead.at + c * ahead.step, 0, ahead.pace};
      for (int span = 0; span < rolled(kSpans); ++span, own.advance(Codes::kSpan / 4)) {
        add_span<Codes, Tokens, 1, Panels>(group + c * panel_step, span, 0, factors + c, block, totals + c, own);
      }
    }
    ahead.advance(kGroup / 4);
  } else {
    UNSPOOL_UNROLL
    for (int span = 0; span < kSpans; ++span, ahead.advance(Codes::kSpan / 4)) {
      add_span<Codes, Tokens, Panels, Panels>(group, span, panel_step, factors, block, totals, ahead);
    }
  }
}

// The most tokens whose sums fit in registers beside narrow codes.
constexpr int kNarrowTokens = kIntTokens < 6 ? kIntTokens : 6;

// The same for any count of tokens. Formats that differ only in how their bits are packed share this code.
template <class Wide, int Panels>
UNSPOOL_OUTLINE void add_widened(const uint8_t* group, const Factors* factors, const Block* block, int tokens,
                                 Vector* totals, Prefetcher ahead) {
  for (int token = 0; token < tokens; token += kNarrowTokens) {
    with_count<kNarrowTokens>(tokens - token, [&](auto count) {
      add_group<Wide, decltype(count)::value, Panels>(group, kGroup * kPanel, factors, block + token,
                                                      totals + token * Panels, ahead);
    });
  }
}

// A family with registers to spare unpacks codes between the dot products of a short draft, which hides both behind
// the reads.
constexpr int kDirectTokens = kIntPanels % 2 == 0 ? 8 : kNarrowTokens;

// Some panels of a format under 8 bits. A full tile of up to kDirectTokens takes the codes as they come. For more
// tokens, each group is widened once.
template <class Codes, int Panels, int MostTokens>
UNSPOOL_OUTLINE void narrow_tile(const Product& product, Tile tile, int tokens) {
  constexpr int kStripeGroups = Codes::kLayout.stripe_groups;
  const Matrix& matrix = *product.matrix;
  const size_t panel_step = tile.apart * matrix.panel_bytes;
  const uint8_t* panel = matrix.data + tile.panel * matrix.panel_bytes;
  if constexpr (kTwoStreams && Panels == 2) tile.passes = 1;  // As always for a pair, which makes the pace a constant.
  // Widening a group is one sweep over its quads, and each tile of tokens is another.
  constexpr int kBytesAGroup = Codes::kStripeBytes / kStripeGroups;
  const int sweeps = MostTokens <= kDirectTokens ? tile.passes : 2 + (tokens - 1) / kNarrowTokens;
  const size_t pace = 1 + kBytesAGroup / (sweeps * kGroup / 4);

  Vector totals[MostTokens * Panels];
  for (int r = 0; r < least(tokens, MostTokens); ++r) {
    for (int c = 0; c < Panels; ++c) totals[r * Panels + c] = 0.0f;
  }
  for (int number = 0; number < matrix.columns / kGroup; ++number) {
    const int place = number % kStripeGroups;
    const uint8_t* header = panel + size_t(number / kStripeGroups) * Codes::kStripeBytes;
    const uint8_t* group = header + Codes::kLayout.header_bytes + place * Codes::kGroupBytes;
    const Block* block = static_cast<const Block*>(product.input.data) + number * product.input.stride + tile.token;
    Prefetcher ahead{ahead_of<Panels, true>(matrix, tile, size_t(number) * kBytesAGroup), panel_step, pace};
    Factors factors[Panels];
    UNSPOOL_UNROLL
    for (int c = 0; c < Panels; ++c) Codes::read_factors(header + c * panel_step, place, factors[c]);
    if constexpr (MostTokens <= kDirectTokens) {
      add_group<Codes, MostTokens, Panels>(group, panel_step, factors, block, totals, ahead);
    } else {
      alignas(64) uint8_t widened[Panels * kGroup * kPanel];
      for (int c = 0; c < Panels; ++c) {
        UNSPOOL_UNROLL
        for (int quad = 0; quad < kGroup / 4; ++quad) {
          ahead.fetch(c, quad);
          UNSPOOL_EACH_PART {
            const Bytes codes = Codes::quad(group + c * panel_step + part * 4 * kLanes, quad / 4, quad % 4);
            store_bytes(widened + c * kGroup * kPanel + 64 * quad + part * 4 * kLanes, codes);
          }
        }
      }
      ahead.advance(kGroup / 4);
      add_widened<typename Codes::Wide, Panels>(widened, factors, block, tokens, totals, ahead);
    }
  }
  for (int r = 0; r < least(tokens, MostTokens); ++r, ++tile.token) {
    Vector values[1][Panels];
    for (int c = 0; c < Panels; ++c) values[0][c] = totals[r * Panels + c];
    deliver(product, tile, values);
  }
}

template <class T, int Tokens, int Panels>
UNSPOOL_OUTLINE void float_tile(const Product& product, const Tile& tile) {
  const Matrix& matrix = *product.matrix;
  const T* panels[Panels];
  uintptr_t ahead[Panels];
  UNSPOOL_UNROLL
  for (int c = 0; c < Panels; ++c) {
    panels[c] = reinterpret_cast<const T*>(matrix.data + (tile.panel + c) * matrix.panel_bytes);
    ahead[c] = address(panels[c]) + 2048;
  }
  Vector sums[Tokens][Panels];
  UNSPOOL_EACH_CELL(Tokens, Panels) sums[r][c] = 0.0f;
  add_products(sums, static_cast<const float*>(product.input.data) + tile.token * product.input.stride,
               product.input.stride, panels, kPanel, matrix.columns, ahead);
  deliver(product, tile, sums);
}

// Covers a product with tiles of at most Tokens by Panels, and calls compute(tokens, panels, tile) on each.
template <int Tokens, int Panels, class Compute>
UNSPOOL_INLINE void cover(const Product& product, Compute compute) {
  const int passes = (product.tokens + Tokens - 1) / Tokens, end = product.first_panel + product.panels;
  for (int panel = product.first_panel; panel < end;) {
    const int panels = panel + Panels <= end ? Panels : 1;
    for (Tile tile{panel, 0, 1, kPanel, 0, passes}; tile.pass < passes; ++tile.pass, tile.token += Tokens) {
      with_count<Tokens>(product.tokens - tile.token, [&](auto tokens) {
        panels == 1 ? compute(tokens, Count<1>(), tile) : compute(tokens, Count<Panels>(), tile);
      });
    }
    panel += panels;
  }
}

// Calls compute(tile) on each pair of panels, if the product pairs them.
template <class Compute>
UNSPOOL_INLINE bool cover_pairs(const Product& product, Compute compute) {
  if constexpr (kTwoStreams) {
    for (int i = 0; product.pair_offset && i < product.panels; ++i) {
      compute(Tile{product.first_panel + i, 0, product.pair_offset, product.pair_output}, Count<2>());
    }
  }
  return product.pair_offset;
}

void multiply_int8(const Product& product) {
  const auto compute_pair = [&](const Tile& tile, auto panels) {
    with_count<kFewTokens>(product.tokens, [&](auto tokens) {
      int8_tile<decltype(tokens)::value, decltype(panels)::value>(product, tile);
    });
  };
  if (cover_pairs(product, compute_pair)) return;
  const auto compute = [&](auto tokens, auto panels, const Tile& tile) {
    int8_tile<decltype(tokens)::value, decltype(panels)::value>(product, tile);
  };
  if constexpr (kIntPanels % 2 == 0) {
    // A single pass overlaps best with its reads, which is worth a less efficient shape.
    if (product.tokens > kIntTokens && product.tokens <= 2 * kIntTokens) {
      return cover<2 * kIntTokens, kIntPanels / 2>(product, compute);
    }
  }
  cover<kIntTokens, kIntPanels>(product, compute);
}

template <Format F>
void multiply_narrow(const Product& product) {
  const auto compute = [&](auto tokens, auto panels, const Tile& tile) {
    narrow_tile<Narrow<F>, decltype(panels)::value, decltype(tokens)::value>(product, tile, decltype(tokens)::value);
  };
  const auto compute_pair = [&](const Tile& tile, auto panels) {
    with_count<kFewTokens>(product.tokens, [&](auto tokens) { compute(tokens, panels, tile); });
  };
  if (cover_pairs(product, compute_pair)) return;
  if constexpr (kIntPanels > 1) {
    if (product.tokens == 1) return cover<1, kIntPanels>(product, compute);
  }
  if (product.tokens <= 2 * kDirectTokens) return cover<kDirectTokens, (kIntPanels + 1) / 2>(product, compute);
  constexpr int kMostTokens = 96;
  for (int panel = product.first_panel, end = panel + product.panels; panel < end;) {
    const bool wide = panel + kIntPanels <= end;
    for (Tile tile{panel, 0, 1, kPanel}; tile.token < product.tokens; tile.token += kMostTokens) {
      const int tokens = least(kMostTokens, product.tokens - tile.token);
      wide ? narrow_tile<Narrow<F>, kIntPanels, kMostTokens>(product, tile, tokens)
           : narrow_tile<Narrow<F>, 1, kMostTokens>(product, tile, tokens);
    }
    panel += wide ? kIntPanels : 1;
  }
}

template <class T>
void multiply_floats(const Product& product) {
  cover<kFloatRows, kFloatVectors>(product, [&](auto tokens, auto panels, const Tile& tile) {
    float_tile<T, decltype(tokens)::value, decltype(panels)::value>(product, tile);
  });
}

void multiply(const Product& whole) {
  // By Format.
  constexpr void (*kMultiply[])(const Product&) = {
      multiply_floats<float>,         multiply_floats<Bfloat>,        multiply_int8,
      multiply_narrow<Format::kInt6>, multiply_narrow<Format::kInt4>, multiply_narrow<Format::kQ4_0>,
      multiply_narrow<Format::kQ5_0>, multiply_narrow<Format::kQ4_K>, multiply_narrow<Format::kQ5_K>,
      multiply_narrow<Format::kQ6_K>};
  for (Product product = whole; product.tokens > 0 && product.panels > 0;) {
    const Matrix& matrix = *product.matrix;
    const int wanted = product.panels;
    if (matrix.rest) product.panels = most(0, least(wanted, matrix.own_panels - product.first_panel));
    kMultiply[int(matrix.format)](product);
    if (product.panels == wanted) return;
    product.matrix = matrix.rest;
    product.input.data = static_cast<Block*>(whole.input.data) + matrix.rest->input_group * whole.input.stride;
    product.first_panel += product.panels - matrix.own_panels;
    product.output += product.panels * kPanel;
    product.panels = wanted - product.panels;
  }
}

void add_product(const FloatProduct& product) {
  const auto tile = [&](auto count, int row, int column) {
    constexpr int kRows = decltype(count)::value, kVectors = kRows == 1 ? 4 : kFloatVectors;
    for (const int end = column + 64; column < end; column += 16 * kVectors) {
      float* output = product.sums + row * product.sums_stride + column;
      const float* right[kVectors];
      uintptr_t ahead[kVectors];
      Vector sums[kRows][kVectors];
      for (int c = 0; c < kVectors; ++c) right[c] = product.right + column + 16 * c, ahead[c] = address(right[c]);
      UNSPOOL_EACH_CELL(kRows, kVectors) sums[r][c] = Vector::at(output + r * product.sums_stride + 16 * c);
      add_products(sums, product.left + row * product.left_stride, product.left_stride, right, product.right_stride,
                   product.steps, ahead);
      UNSPOOL_EACH_CELL(kRows, kVectors) sums[r][c].put(output + r * product.sums_stride + 16 * c);
    }
  };
  for (int column = 0; column < product.columns; column += 64) {
    int row = 0;
    for (; row + 4 <= product.rows; row += 4) tile(Count<4>(), row, column);
    for (; row < product.rows; ++row) tile(Count<1>(), row, column);
  }
}
