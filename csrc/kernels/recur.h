// Kernels of the recurrent layers. They take one token after another, so that a cut of the input changes no bit.
#pragma once

void convolve(const float* const* inputs, int taps, const float* weights, size_t stride, const float* bias, int size,
              float* output) {
  for (int i = 0; i < size; i += 16) {
    Vector sum = bias ? Vector::at(bias + i) : Vector(0.0f);
    for (int tap = 0; tap < taps; ++tap) {
      sum = fused(Vector::at(inputs[tap] + i), Vector::at(weights + tap * stride + i), sum);
    }
    sum.put(output + i);
  }
}

// The state's columns do not meet, so a few strips of 16 go through all the tokens while they stay in the first cache.
template <int Strips>
UNSPOOL_OUTLINE void recur_strips(const RecurrenceJob& job, int column) {
  const int size = job.key_size;
  const size_t strip = size_t{16} * size;
  const float* from = job.from + size_t(column) * size;
  float* const to = job.to + size_t(column) * size;
  // For one token the state comes from memory, and the strips after these are wanted next.
  uintptr_t ahead = address(from + Strips * strip);
  for (size_t token = 0, at = 0; token < size_t(job.tokens); ++token, at += job.stride) {
    const float *query = job.query + at, *key = job.key + at;
    const Vector decay = job.decay[at];
    Vector updates[Strips], sums[Strips];
    UNSPOOL_EACH_CELL(1, Strips) sums[c] = 0.0f;
    for (int i = 0; job.delta_rule && i < size; ++i) {
      UNSPOOL_EACH_CELL(1, Strips) sums[c] = fused(Vector::at(from + c * strip + 16 * i), key[i], sums[c]);
    }
    UNSPOOL_EACH_CELL(1, Strips) {
      updates[c] = (Vector::at(job.value + at + column + 16 * c) - sums[c] * decay) * job.rate[at];
      sums[c] = 0.0f;
    }
    for (int i = 0; i < size; ++i) {
      const Vector key_i = key[i], query_i = query[i];
      UNSPOOL_EACH_CELL(1, Strips) {
        if (token == 0) fetch(ahead), ahead += 64;
        const Vector cell = fused(updates[c], key_i, Vector::at(from + c * strip + 16 * i) * decay);
        cell.put(to + c * strip + 16 * i);
        sums[c] = fused(cell, query_i, sums[c]);
      }
    }
    UNSPOOL_EACH_CELL(1, Strips) sums[c].put(job.output + at + column + 16 * c);
    from = to;
  }
}

void recur(const RecurrenceJob& job) {
  constexpr int kStrips = kLanes == 16 ? 4 : 2;  // As many as the registers hold updates and sums for.
  int column = 0;
  for (; column + 16 * kStrips <= job.width; column += 16 * kStrips) recur_strips<kStrips>(job, column);
  for (; column < job.width; column += 16) recur_strips<1>(job, column);
}
