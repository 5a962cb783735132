// Attention in integers, over a cache of 8-bit codes. api.h describes its pages.
//
// A head's queries, keys and values are rotated, and each gets one scale. The weights of the softmax take up the
// values' scales and are rounded in blocks of 32 positions. Integer sums are exact, so the order of their terms is
// free.
#pragma once

constexpr int kWeightBlock = 2 * kPage;
// The weights of a strand, which is every other pair of a block, are scaled to add up to this. Rounding adds at most 8,
// and 258 times the largest value is still under 2^15.
constexpr float kStrandSum = 250;

// The Hadamard rotation of each power of two that divides the head. Doing it twice multiplies by that size.
UNSPOOL_INLINE void rotate_into(const float* input, int width, float* head) {
  for (int i = 0; i < width; i += 16) {
    butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(Vector::at(input + i))))).put(head + i);
  }
  for (int half = 16; !(width & half); half *= 2) {
    for (int i = 0; i < width; i += 16) {
      if (i & half) continue;
      const Vector a = Vector::at(head + i), b = Vector::at(head + i + half);
      (a + b).put(head + i);
      (a - b).put(head + i + half);
    }
  }
}

void rotate_head(float* head, int width) { rotate_into(head, width, head); }

UNSPOOL_INLINE float rotation_gain(int width) { return static_cast<float>(width & -width); }

// Rotates a head and rounds it. Returns the scale of its codes, which is NaN unless the head is finite.
template <Limits Kind>
float round_head(const float* head, int width, int8_t* codes) {
  Vector rotated[kMostHeadSize / 16];
  rotate_into(head, width, reinterpret_cast<float*>(rotated));
  const float reach = reach_of<Kind>(rotated, width / 16), inverse = inverse_of(reach);
  Vector sum = 0.0f;
  for (int i = 0; i < width; i += 16) sum = sum + round_run(rotated[i / 16], inverse, codes + i);
  const float whole = total(sum);
  return whole == whole ? reach * (1.0f / 127) : whole;
}

void store_int8(const float* key, const float* value, int width, int slot, uint8_t* head) {
  float* scales = reinterpret_cast<float*>(head);
  uint8_t *keys = head + kPageScaleBytes, *values = keys + kPage * width;
  int8_t key_codes[kMostHeadSize], value_codes[kMostHeadSize];
  scales[slot] = round_head<Limits::kWeights>(key, width, key_codes);
  const float scale = round_head<Limits::kNone>(value, width, value_codes) / rotation_gain(width);

  keys += slot * 4;
  values += slot / 4 * 64 + slot % 4;
  for (int run = 0; run < width; run += 16, keys += 256, values += 256) {
    UNSPOOL_UNROLL
    for (int i = 0; i < 16; i += 4) {
      uint32_t quad;
      memcpy(&quad, key_codes + run + i, 4);
      quad ^= 0x80808080;  // Adds 128 to each byte.
      memcpy(keys + 16 * i, &quad, 4);
    }
    UNSPOOL_UNROLL
    for (int i = 0; i < 16; ++i) values[4 * i] = value_codes[run + i];
  }
  // Rows that cannot see a position multiply its value's scale by zero. So a NaN moves to the key, which they mask.
  scales[kPage + slot] = scale == scale ? scale : 0;
  if (scale != scale) scales[slot] = scale;
}

// A rounded query takes the place of its floats: the codes, a start for each run (see Block), and the scale.
struct RoundedQueries {
  const float* rows;
  int width;

  UNSPOOL_INLINE const int8_t* codes(int row) const { return reinterpret_cast<const int8_t*>(rows + row * width); }
  UNSPOOL_INLINE const int8_t* starts(int row) const { return codes(row) + width; }
  UNSPOOL_INLINE float scale(int row) const { return rows[(row + 1) * width - 1]; }
};

void store_query(const float* query, float scale, int width, CacheFormat format, float* output) {
  if (format != CacheFormat::kInt8) return scale_add(query, scale, nullptr, width, output);
  int8_t codes[kMostHeadSize];
  scale_add(query, scale / rotation_gain(width), nullptr, width, output);
  const float step = round_head<Limits::kInputs>(output, width, codes);
  output[width - 1] = step == 0 ? 1 : step;  // Zero would turn a masked score into NaN.
  for (int run = 0; run < width / 16; ++run) {
    memcpy(output + 4 * run, codes + 16 * run, 16);
    const int32_t start = start_of_run(codes + 16 * run);
    memcpy(output + width / 4 + run, &start, sizeof start);
  }
}

// Adds four lines of a page, for each vector, to the sums of each row. A row has 16 bytes at `rows`.
template <bool UnsignedLines, int Rows, int Vectors>
UNSPOOL_INLINE void add_lines(Ints (&sums)[Rows][Vectors * kParts], const uint8_t* const (&lines)[Vectors],
                              const uintptr_t (&ahead)[Vectors], int at, const int8_t* rows, size_t row_stride) {
  UNSPOOL_UNROLL
  for (int quad = 0; quad < 4; ++quad) {
    Bytes loaded[Vectors * kParts];
    UNSPOOL_UNROLL
    for (int c = 0; c < Vectors; ++c) {
      fetch_far(ahead[c] + at + 64 * quad);
      UNSPOOL_EACH_PART loaded[c * kParts + part] = load_bytes(lines[c] + at + 64 * quad + part * 4 * kLanes);
    }
    UNSPOOL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Bytes factor = splat_quad(rows + r * row_stride + 4 * quad);
      UNSPOOL_UNROLL
      for (int c = 0; c < Vectors * kParts; ++c) {
        sums[r][c] = UnsignedLines ? add_dot(sums[r][c], loaded[c], factor) : add_dot(sums[r][c], factor, loaded[c]);
      }
    }
  }
}

// The scores are still to be multiplied by their query's scale.
template <int Rows>
UNSPOOL_OUTLINE void score_int8(const Stretch<uint8_t>& stretch, RoundedQueries queries, float* scores) {
  constexpr int kVectors = kFloatVectors, kRegisters = kVectors * kParts;
  const int width = queries.width;
  for (int page = stretch.first_page; page < stretch.end_page; page += kVectors) {
    const uint8_t* keys[kVectors];
    uintptr_t ahead[kVectors];
    UNSPOOL_UNROLL
    for (int c = 0; c < kVectors; ++c) {
      keys[c] = stretch.keys(least(page + c, stretch.end_page - 1));
      ahead[c] = stretch.after_keys(page + c);
      fetch_far(ahead[c] - kPageScaleBytes);
      fetch_far(ahead[c] - kPageScaleBytes / 2);
    }
    Ints totals[Rows][kRegisters];
    UNSPOOL_EACH_CELL(Rows, kRegisters) totals[r][c] = splat_int(0);
    UNSPOOL_ROLLED
    for (int run = 0; run < width / 16; ++run) {
      Ints sums[Rows][kRegisters];
      UNSPOOL_EACH_CELL(Rows, kRegisters) sums[r][c] = splat_start(queries.starts(r) + 4 * run);
      add_lines<true>(sums, keys, ahead, 256 * run, queries.codes(0) + 16 * run, 4 * width);
      auto* kept = Rows > 2 ? in_memory(totals) : totals;
      UNSPOOL_EACH_CELL(Rows, kRegisters) kept[r][c] = add_ints(kept[r][c], whole_sums(sums[r][c]));
    }
    UNSPOOL_EACH_CELL(Rows, kVectors) {
      const Vector scales = Vector::at(reinterpret_cast<const float*>(keys[c] - kPageScaleBytes));
      (as_vector(totals[r] + c * kParts) * scales).put(scores + r * kScoreStride + page * kPage % kSegment + c * kPage);
    }
  }
}

// 2^x to about 2e-3, for x up to 0. It is exactly 0 from -60 down, as masked scores need. NaN stays NaN.
UNSPOOL_INLINE Vector rough_power_of_two(Vector x) {
  constexpr float kRounder = 0x1.8p23f + 127, kAtZero = 1.000443f;
  x = maximum(-60.0f, x);
  Vector power = x + kRounder;
  const Vector rest = x - (power - kRounder);
  UNSPOOL_EACH_PART power.parts[part] = to_exponent(power.parts[part]);
  return fused(fused(fused(rest, 0.238429f, 0.703448f), rest, kAtZero), power, -0x1p-60f * kAtZero);
}

// The weights of some rows, from one position of the segment to before another. Both are multiples of kWeightBlock.
struct RoundedWeights {
  int begin, end;
  alignas(64) uint8_t codes[kFloatRows][kSegment];
  float scales[kFloatRows][kSegment / kWeightBlock];
};

// Turns one row's scores into rounded weights. Writes their largest score and their sum to `summary`.
UNSPOOL_INLINE void softmax_int8(float* scores, float scale, const float* value_scales, RoundedWeights& weights,
                                 int row, float* summary) {
  const int begin = weights.begin, end = weights.end;
  Vector peaks = -INFINITY, sum = 0.0f;
  for (int i = begin; i < end; i += kWeightBlock) {
    peaks = maximum(peaks, maximum(Vector::at(scores + i), Vector::at(scores + i + 16)));
  }
  const float peak = largest(peaks);
  for (int i = begin; i < end; i += 16) {
    const Vector weight = rough_power_of_two((Vector::at(scores + i) - peak) * (scale * 1.44269504f));
    sum = sum + weight;
    (weight * Vector::at(value_scales + i)).put(scores + i);
  }
  for (int i = begin; i < end; i += kWeightBlock) {
    const Vector low = Vector::at(scores + i), high = Vector::at(scores + i + 16);
    Vector strands = low + high;
    strands = strands + exchanged<8>(strands);
    strands = strands + exchanged<4>(strands);
    strands = strands + exchanged<1>(strands);
    const Floats step =
        larger(splat(1e-33f), mul(maximum(strands, exchanged<2>(strands)).parts[0], splat(1 / kStrandSum)));
    const Floats inverse = divide(splat(1), step);
    Floats scaled[2 * kParts];
    UNSPOOL_EACH_PART scaled[part] = mul(low.parts[part], inverse),
                      scaled[kParts + part] = mul(high.parts[part], inverse);
    store_unsigned(weights.codes[row] + i, scaled);
    weights.scales[row][i / kWeightBlock] = first(step);
  }
  summary[0] = peak * scale;
  summary[1] = total(sum);
}

// Adds one block's weighted values, for Vectors * 16 dimensions from `column`.
template <int Rows, int Vectors>
UNSPOOL_INLINE void weigh_block(const uint8_t* const (&pages)[2], const uintptr_t (&later)[2],
                                const RoundedWeights& weights, int position, int column, float* partials, int stride) {
  constexpr int kRegisters = Vectors * kParts;
  Ints sums[Rows][kRegisters], excess[1][kRegisters];
  UNSPOOL_EACH_CELL(Rows, kRegisters) sums[r][c] = excess[0][c] = splat_int(0);
  UNSPOOL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const uint8_t* lines[Vectors];
    uintptr_t ahead[Vectors];
    UNSPOOL_UNROLL
    for (int c = 0; c < Vectors; ++c) lines[c] = pages[half] + 256 * c, ahead[c] = later[half] + 256 * c;
    const int8_t* codes = reinterpret_cast<const int8_t*>(weights.codes[0]) + position + half * kPage;
    add_lines<false>(sums, lines, ahead, 16 * column, codes, kSegment);
    // A family that takes 128 off each unsigned byte learns what that adds from a row of zeros.
    static constexpr int8_t kZeros[kPage] = {};
    if constexpr (!kUnsignedBytes) add_lines<false>(excess, lines, ahead, 16 * column, kZeros, 0);
  }
  UNSPOOL_EACH_CELL(Rows, Vectors) {
    UNSPOOL_EACH_PART {
      Floats sum = to_floats(whole_sums(sums[r][c * kParts + part]));
      if constexpr (!kUnsignedBytes) sum = sub(sum, to_floats(excess[0][c * kParts + part]));
      float* output = partials + r * stride + column + 16 * c + part * kLanes;
      store(output, mul_add(sum, splat(weights.scales[r][position / kWeightBlock]), load(output)));
    }
  }
}

template <int Rows>
UNSPOOL_OUTLINE void weigh_int8(const Stretch<uint8_t>& stretch, const RoundedWeights& weights, float* partials) {
  const int width = stretch.job.width;
  for (int position = weights.begin; position < weights.end; position += kWeightBlock) {
    const uint8_t* pages[2];
    uintptr_t later[2];
    for (int half = 0; half < 2; ++half) {
      // A page outside the stretch may not exist. Its weights are zero, so any other can stand in for it.
      const int page = (stretch.job.segment * kSegment + position) / kPage + half;
      pages[half] = stretch.values(most(stretch.first_page, least(page, stretch.end_page - 1)));
      later[half] = stretch.after_values(most(stretch.first_page, page));
      fetch_far(later[half] - kPageScaleBytes);
      fetch_far(later[half] - kPageScaleBytes / 2);
    }
    int column = 0;
    for (; column + 16 * kFloatVectors <= width; column += 16 * kFloatVectors) {
      weigh_block<Rows, kFloatVectors>(pages, later, weights, position, column, partials, width + 16);
    }
    for (; kFloatVectors > 1 && column < width; column += 16) {
      weigh_block<Rows, 1>(pages, later, weights, position, column, partials, width + 16);
    }
  }
}

void attend_rows_int8(const AttentionJob& job, int first_row, int rows) {
  const int width = job.width, start = job.segment * kSegment;
  const auto begin = [&](int row) { return most(job.begin[first_row + row] - start, 0); };
  const auto end = [&](int row) { return least(job.end[first_row + row] - start, kSegment); };
  const Stretch<uint8_t> stretch(job, first_row, rows);
  const RoundedQueries queries{job.queries + first_row * width, width};
  alignas(64) float scores[kFloatRows * kScoreStride], value_scales[kSegment];
  with_count<kFloatRows>(rows, [&](auto count) { score_int8<decltype(count)::value>(stretch, queries, scores); });

  RoundedWeights weights;
  weights.begin = begin(0) / kWeightBlock * kWeightBlock;
  weights.end = (end(rows - 1) + kWeightBlock - 1) / kWeightBlock * kWeightBlock;
  const auto fill_outside = [&](float* row, int from, int to, float value) {
    for (int i = weights.begin; i < from; ++i) row[i] = value;
    for (int i = to; i < weights.end; ++i) row[i] = value;
  };
  for (int page = stretch.first_page; page < stretch.end_page; ++page) {
    memcpy(value_scales + page * kPage - start, stretch.keys(page) - kPageScaleBytes / 2, kPage * sizeof(float));
  }
  fill_outside(value_scales, begin(0), end(rows - 1), 0);  // Slots that were never written may hold anything.

  float* partials = job.partials + first_row * (width + 16);
  for (int r = 0; r < rows; ++r) {
    float *row = scores + r * kScoreStride, *partial = partials + r * (width + 16);
    fill_outside(row, begin(r), end(r), -INFINITY);
    softmax_int8(row, queries.scale(r), value_scales, weights, r, partial + width);
    for (int i = 0; i < width; i += 16) Vector(0.0f).put(partial + i);
  }
  with_count<kFloatRows>(rows, [&](auto count) { weigh_int8<decltype(count)::value>(stretch, weights, partials); });
}

void store_key_value(const float* key, const float* value, int width, CacheFormat format, int slot, uint8_t* head) {
  if (format == CacheFormat::kInt8) return store_int8(key, value, width, slot, head);
  if (format == CacheFormat::kFloat16) return store_as(key, value, width, slot, reinterpret_cast<Half*>(head));
  store_as(key, value, width, slot, reinterpret_cast<float*>(head));
}

void attend(const AttentionJob& job) {
  // By CacheFormat.
  constexpr void (*kAttend[])(const AttentionJob&, int, int) = {attend_rows<float>, attend_rows<Half>,
                                                                attend_rows_int8};
  for (int row = 0; row < job.rows; row += kFloatRows) {
    kAttend[int(job.format)](job, row, least(kFloatRows, job.rows - row));
  }
}
