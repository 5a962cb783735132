// Attention in floats over one segment of a paged cache: one recipe for prompts and for single tokens.
#pragma once

template <class T>
void store_as(const float* key, const float* value, int width, int slot, T* head) {
  for (int i = 0; i < width; i += 16) {
    T narrow[16];
    Vector::at(key + i).put(narrow);
    for (int j = 0; j < 16; ++j) head[(i + j) * kPage + slot] = narrow[j];
    Vector::at(value + i).put(head + (kPage + slot) * width + i);
  }
}

// The pages that some rows see of a segment. Keys are read first, then values, then most likely the next segment.
template <class T>
struct Stretch {
  static constexpr int kLookAhead = 4;  // In pages. They lie apart, so the hardware cannot foresee them.
  const AttentionJob& job;
  int first_page, end_page, last_page;  // The last is that of the whole sequence.
  bool again;  // Whether these rows are the second to read them, and so fetch the next segment.

  UNSPOOL_INLINE Stretch(const AttentionJob& job, int first_row, int rows)
      : job(job),
        first_page(most(job.begin[first_row], job.segment * kSegment) / kPage),
        end_page((least(job.end[first_row + rows - 1], (job.segment + 1) * kSegment) + kPage - 1) / kPage),
        last_page((job.end[job.rows - 1] - 1) / kPage),
        again(first_row == kFloatRows) {}

  UNSPOOL_INLINE const T* keys(int page) const {
    return reinterpret_cast<const T*>(job.pages[page] + job.offset + (sizeof(T) == 1 ? kPageScaleBytes : 0));
  }
  UNSPOOL_INLINE const T* values(int page) const { return keys(page) + kPage * job.width; }
  UNSPOOL_INLINE uintptr_t after_values(int page) const {
    if (again) return address(values(least(page + kSegment / kPage, last_page)));
    page += kLookAhead;
    return address(page < end_page ? values(page) : keys(least(page, last_page)));
  }
  UNSPOOL_INLINE uintptr_t after_keys(int page) const {
    if (again) return address(keys(least(page + kSegment / kPage, last_page)));
    page += kLookAhead;
    return address(page < end_page ? keys(page) : values(least(page - end_page + first_page, end_page - 1)));
  }
};

// The width of a tile. Where it is usually one vector, a few rows take two, or each sum would wait for its last step.
template <int Rows>
constexpr int kTileVectors = kFloatVectors == 1 && 2 * Rows <= kFloatRows ? 2 : kFloatVectors;

// In the functions below, `scores` is [rows][kScoreStride] and starts at the segment's first position.
constexpr int kScoreStride = kSegment + kTileVectors<1> * kPage;

template <int Rows, class T>
UNSPOOL_OUTLINE void score(const Stretch<T>& stretch, const float* queries, float* scores) {
  constexpr int kVectors = kTileVectors<Rows>;
  const int width = stretch.job.width;
  for (int page = stretch.first_page; page < stretch.end_page; page += kVectors) {
    const T* keys[kVectors];
    uintptr_t ahead[kVectors];
    UNSPOOL_UNROLL
    for (int c = 0; c < kVectors; ++c) {
      keys[c] = stretch.keys(least(page + c, stretch.end_page - 1));
      ahead[c] = stretch.after_keys(page + c);
    }
    Vector sums[Rows][kVectors];
    UNSPOOL_EACH_CELL(Rows, kVectors) sums[r][c] = 0.0f;
    add_products(sums, queries, width, keys, kPage, width, ahead);
    UNSPOOL_EACH_CELL(Rows, kVectors)
    sums[r][c].put(scores + r * kScoreStride + page * kPage % kSegment + c * kPage);
  }
}

// Turns one row's scores, from begin to before end, into weights. Writes their largest score and sum to `summary`.
UNSPOOL_INLINE void softmax(float* scores, int begin, int end, float* summary) {
  for (; begin % 16; --begin) scores[begin - 1] = -INFINITY;
  for (; end % 16; ++end) scores[end] = -INFINITY;
  Vector peaks = -INFINITY, sum = 0.0f;
  for (int i = begin; i < end; i += 16) peaks = maximum(peaks, Vector::at(scores + i));
  const float peak = largest(peaks);
  for (int i = begin; i < end; i += 16) {
    const Vector weights = exponential(Vector::at(scores + i) - peak);
    weights.put(scores + i);
    sum = sum + weights;
  }
  summary[0] = peak;
  summary[1] = total(sum);
}

// Adds the weighted values of the positions from begin to before end, for Vectors * 16 dimensions from `column`.
template <int Rows, int Vectors, class T>
UNSPOOL_OUTLINE void weigh(const Stretch<T>& stretch, const float* scores, int begin, int end, int column,
                           float* partials) {
  const int width = stretch.job.width;
  Vector sums[Rows][Vectors];
  UNSPOOL_EACH_CELL(Rows, Vectors) sums[r][c] = Vector::at(partials + r * (width + 16) + column + 16 * c);
  while (begin < end) {
    const int page = begin / kPage, slot = begin % kPage, steps = least(kPage - slot, end - begin);
    const T* values[Vectors];
    uintptr_t ahead[Vectors];
    UNSPOOL_UNROLL
    for (int c = 0; c < Vectors; ++c) {
      values[c] = stretch.values(page) + slot * width + column + 16 * c;
      ahead[c] = stretch.after_values(page) + (column + 16 * c) * sizeof(T);
    }
    add_products(sums, scores + begin % kSegment, kScoreStride, values, width, steps, ahead);
    begin += steps;
  }
  UNSPOOL_EACH_CELL(Rows, Vectors) sums[r][c].put(partials + r * (width + 16) + column + 16 * c);
}

template <class T>
void attend_rows(const AttentionJob& job, int first_row, int rows) {
  const int width = job.width, start = job.segment * kSegment;
  int begin[kFloatRows] = {}, end[kFloatRows] = {};
  for (int r = 0; r < rows; ++r) {
    begin[r] = most(job.begin[first_row + r], start);
    end[r] = least(job.end[first_row + r], start + kSegment);
  }
  const Stretch<T> stretch(job, first_row, rows);
  alignas(64) float scores[kFloatRows * kScoreStride];
  float* partials = job.partials + first_row * (width + 16);
  with_count<kFloatRows>(
      rows, [&](auto count) { score<decltype(count)::value>(stretch, job.queries + first_row * width, scores); });
  for (int r = 0; r < rows; ++r) {
    float* partial = partials + r * (width + 16);
    softmax(scores + r * kScoreStride, begin[r] - start, end[r] - start, partial + width);
    for (int i = 0; i < width; i += 16) Vector(0.0f).put(partial + i);
  }
  // A row must not touch a value that it cannot see, even with weight zero: that value may be NaN. So the positions
  // are cut wherever the set of rows that see them changes.
  for (int position = begin[0], low = 0, high = 0; low < rows;) {
    while (high < rows && begin[high] <= position) ++high;
    const int stop = high < rows ? least(begin[high], end[low]) : end[low];
    with_count<kFloatRows>(high - low, [&](auto count) {
      constexpr int kRows = decltype(count)::value, kVectors = kTileVectors<kRows>;
      const float* weights = scores + low * kScoreStride;
      float* sums = partials + low * (width + 16);
      int column = 0;
      for (; column + 16 * kVectors <= width; column += 16 * kVectors) {
        weigh<kRows, kVectors>(stretch, weights, position, stop, column, sums);
      }
      for (; column < width; column += 16) weigh<kRows, 1>(stretch, weights, position, stop, column, sums);
    });
    position = stop;
    while (low < rows && end[low] <= position) ++low;
  }
}

void merge(float* sum, const float* partial, int width) {
  const float peak = sum[width] > partial[width] ? sum[width] : partial[width];
  const Vector old_share = exponential(sum[width] - peak), new_share = exponential(partial[width] - peak);
  for (int i = 0; i < width; i += 16) {
    fused(Vector::at(partial + i), new_share, Vector::at(sum + i) * old_share).put(sum + i);
  }
  sum[width] = peak;
  sum[width + 1] = sum[width + 1] * first(old_share.parts[0]) + partial[width + 1] * first(new_share.parts[0]);
}
