// Matrix products. Each output is one lane's sum over the columns in order, whatever the tile that computes it.
#pragma once

// A format's `quad` gives one register of unsigned weights, each kOffset too high, from a run of four quads.
struct Int8 {
  static constexpr int kOffset = 128, kRunBytes = 256;
  static constexpr bool kGroupScales = false, kUnsigned = kUnsignedBytes;
  UNSPOOL_INLINE static Bytes quad(const uint8_t* run, int index) { return load_bytes(run + 64 * index); }
};

struct Int4 {
  static constexpr int kOffset = 64, kRunBytes = 128;
  static constexpr bool kGroupScales = true, kUnsigned = kUnsignedSmall;
  UNSPOOL_INLINE static Bytes quad(const uint8_t* run, int index) {
    const Bytes pairs = load_bytes(run + 64 * (index / 2));
    return level(index % 2 ? nibbles<4>(pairs) : nibbles<0>(pairs));
  }
};

// The part of a product that fits in registers.
struct Tile {
  int panel, token;
  uintptr_t ahead;  // Where to prefetch, and how far to move on for each line of weights that is used.
  size_t pace;
};

// A tile's panels are neighbours, except in a family that reads two streams: there, the second is the first's twin.
UNSPOOL_INLINE int panels_apart(const Product& product) { return kTwoStreams ? product.twin : 1; }
static_assert(!kTwoStreams || (kIntPanels == 1 && kFloatVectors == 1));

template <int Tokens, int Panels>
UNSPOOL_INLINE void deliver(const Product& product, const Tile& tile, Vector (&values)[Tokens][Panels]) {
  const size_t stride = product.output_stride, step = kTwoStreams ? product.twin_output : kPanel;
  float* output = product.output + tile.token * stride + (tile.panel - product.first_panel) * kPanel;
  if (const float* bias = product.matrix->bias) {
    UNSPOOL_EACH_CELL(Tokens, Panels)
    values[r][c] = values[r][c] + Vector::at(bias + (tile.panel + c * panels_apart(product)) * kPanel);
  }
  if (product.scale != 1) {
    UNSPOOL_EACH_CELL(Tokens, Panels) values[r][c] = values[r][c] * product.scale;
  }
  if (product.accumulate) {
    UNSPOOL_EACH_CELL(Tokens, Panels) values[r][c] = values[r][c] + Vector::at(output + r * stride + c * step);
  }
  UNSPOOL_EACH_CELL(Tokens, Panels) values[r][c].put(output + r * stride + c * step);
}

template <class Weights, int Tokens, int Panels>
UNSPOOL_OUTLINE void integer_tile(const Product& product, const Tile& tile) {
  const Matrix& matrix = *product.matrix;
  const int groups = matrix.columns / kGroup;
  const size_t panel_bytes = matrix.panel_bytes, stride = product.input.stride, pace = tile.pace;
  const size_t panel_step = panels_apart(product) * panel_bytes;
  const uint8_t* scales = matrix.data + tile.panel * panel_bytes;
  const uint8_t* run = scales + panel_bytes - size_t{4} * groups * Weights::kRunBytes;
  const Block* blocks = static_cast<const Block*>(product.input.data) + tile.token;
  uintptr_t ahead = tile.ahead;

  Vector totals[Tokens][Panels];
  UNSPOOL_EACH_CELL(Tokens, Panels) totals[r][c] = 0.0f;
  for (int group = 0; group < groups; ++group) {
    const Block* block = blocks + group * stride;
#ifdef __GNUC__
    // The totals of a large tile belong in memory. Left to itself, the compiler shuffles them among the sums.
    if constexpr (Tokens * Panels > 4) asm("" : "+m"(totals));
#endif
    if constexpr (Weights::kGroupScales) fetch(ahead), ahead += pace * Panels / 2;
    Ints sums[Tokens][Panels * kParts];
    sum_group<Weights>(sums, run, panel_step, block, ahead, pace);
    UNSPOOL_EACH_CELL(Tokens, Panels) {
      Vector value;
      UNSPOOL_EACH_PART value.parts[part] = to_floats(sums[r][c * kParts + part]);
      if constexpr (Weights::kGroupScales) {
        value = value * Vector::at(reinterpret_cast<const Bfloat*>(scales + c * panel_step) + group * kPanel);
      }
      totals[r][c] = fused(value, block[r].scale, totals[r][c]);
    }
  }
  Vector values[Tokens][Panels];
  UNSPOOL_EACH_CELL(Tokens, Panels) {
    const float* row_scales = reinterpret_cast<const float*>(scales + c * panel_step);
    values[r][c] = Weights::kGroupScales ? totals[r][c] : totals[r][c] * Vector::at(row_scales);
  }
  deliver(product, tile, values);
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
UNSPOOL_INLINE void cover(const Product& product, bool wide, Compute compute) {
  constexpr size_t kLookAhead = 8192;
  const Matrix& matrix = *product.matrix;
  const int passes = (product.tokens + Tokens - 1) / Tokens, end = product.first_panel + product.panels;
  for (int panel = product.first_panel; panel < end;) {
    const int panels = wide && panel + Panels <= end ? Panels : 1;
    // One pass over one panel is a plain stream. Otherwise the passes share out the fetching of the next panels, so
    // that memory stays busy all the while.
    const size_t bytes = panels * matrix.panel_bytes;
    Tile tile{panel, 0, address(matrix.data + panel * matrix.panel_bytes), size_t((63 + passes) / passes)};
    tile.ahead += panels * passes == 1 ? kLookAhead : bytes;
    for (; tile.token < product.tokens; tile.token += Tokens, tile.ahead += bytes / passes) {
      with_count<Tokens>(product.tokens - tile.token, [&](auto tokens) {
        panels == 1 ? compute(tokens, Count<1>(), tile) : compute(tokens, Count<Panels>(), tile);
      });
    }
    panel += panels;
  }
}

template <class Weights>
void multiply_integers(const Product& product) {
  if constexpr (kTwoStreams) {
    for (int i = 0; product.twin && i < product.panels; ++i) {
      with_count<kFewTokens>(product.tokens, [&](auto tokens) {
        const Tile tile{product.first_panel + i, 0, address(product.matrix->data), 0};
        integer_tile<Weights, decltype(tokens)::value, 2>(product, tile);
      });
    }
    if (product.twin) return;
  }
  cover<kIntTokens, kIntPanels>(product, product.tokens > kFewTokens, [&](auto tokens, auto panels, const Tile& tile) {
    integer_tile<Weights, decltype(tokens)::value, decltype(panels)::value>(product, tile);
  });
}

template <class T>
void multiply_floats(const Product& product) {
  cover<kFloatRows, kFloatVectors>(product, true, [&](auto tokens, auto panels, const Tile& tile) {
    float_tile<T, decltype(tokens)::value, decltype(panels)::value>(product, tile);
  });
}

void multiply(const Product& product) {
  if (product.tokens == 0) return;
  switch (product.matrix->format) {
    case Format::kFloat32:
      return multiply_floats<float>(product);
    case Format::kBfloat16:
      return multiply_floats<Bfloat>(product);
    case Format::kInt8:
      return multiply_integers<Int8>(product);
    case Format::kInt4:
      return multiply_integers<Int4>(product);
  }
}
