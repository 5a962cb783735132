// Rounds the inputs of integer matrices to 8 bits.
#pragma once

template <int Distance>
UNSPOOL_INLINE Vector butterfly(const Vector& x) {
  constexpr auto sign = [](int lane) { return lane & Distance ? -1.0f : 1.0f; };
  static constexpr float kSigns[16] = {sign(0), sign(1), sign(2),  sign(3),  sign(4),  sign(5),  sign(6),  sign(7),
                                       sign(8), sign(9), sign(10), sign(11), sign(12), sign(13), sign(14), sign(15)};
  return fused(x, Vector::at(kSigns), exchanged<Distance>(x));
}

// The Hadamard rotation spreads an outlier over its group, so that one scale suits all of it. The weights carry the
// same rotation and its factor of 1/64. It also spreads a NaN or an infinity, which then reaches the block's scale.
UNSPOOL_INLINE void rotate(const Matrix& matrix, int group, const float* values, Vector (&x)[4]) {
  Vector y[4];
  UNSPOOL_UNROLL
  for (int i = 0; i < 4; ++i) {
    y[i] = Vector::at(values + 16 * i);
    const int column = group * kGroup + 16 * i;
    if (matrix.scale) y[i] = (y[i] - Vector::at(matrix.shift + column)) * Vector::at(matrix.scale + column);
    y[i] = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(y[i]))));
  }
  const Vector a = y[0] + y[1], b = y[0] - y[1], c = y[2] + y[3], d = y[2] - y[3];
  x[0] = a + c, x[1] = b + d, x[2] = a - c, x[3] = b - d;
}

// Which side's limits on pairs and strands, as api.h gives them, some codes must keep to.
enum class Limits { kNone, kInputs, kWeights };

// The magnitude that becomes code 127: the peak, or more where a pair or a strand would pass its limit.
template <Limits Kind>
UNSPOOL_INLINE float reach_of(const Vector* x, int runs) {
  Vector peaks = 0.0f, energies = 0.0f;
  for (int i = 0; i < runs; ++i) {
    Vector pairs = 0.0f;
    if (Kind == Limits::kInputs) pairs = magnitude(fused(exchanged<1>(x[i]), kPairShare, x[i]));
    if (Kind == Limits::kWeights) pairs = (x[i] + exchanged<1>(x[i])) * (127 / (kPairSum - 0.5f));
    peaks = maximum(peaks, maximum(magnitude(x[i]), pairs));
  }
  const float peak = largest(peaks);
  if (Kind == Limits::kNone || !(peak > 1e-30f)) return peak;
  const Vector inverse = 1 / peak;  // The squares themselves could overflow or vanish.
  for (int i = 0; i < runs; ++i) {
    const Vector unit = x[i] * inverse;
    Vector energy = unit * unit;
    energy = energy + exchanged<8>(energy);
    energy = energy + exchanged<4>(energy);
    energies = maximum(energies, energy + exchanged<1>(energy));
  }
  const float excess = sqrtf(first(maximum(energies, exchanged<2>(energies)).parts[0])) * (127 / kStrandLength);
  return peak * (excess > 1 ? excess : 1);
}

UNSPOOL_INLINE float inverse_of(float reach) { return reach > 1e-30f ? 127 / reach : 0.0f; }

// Stores a run's codes, and returns them as floats.
UNSPOOL_INLINE Vector round_run(const Vector& x, float inverse, int8_t* codes) {
  const Vector rounded = (x * inverse + 0x1.8p23f) - 0x1.8p23f;
  UNSPOOL_EACH_PART store_rounded(codes + part * kLanes, rounded.parts[part]);
  return rounded;
}

UNSPOOL_INLINE int32_t whole_or_zero(float sum) { return sum == sum ? static_cast<int32_t>(sum) : 0; }

UNSPOOL_INLINE void round_block(const Vector (&x)[4], float reach, float inverse, Block& block) {
  Vector sum = 0.0f;
  UNSPOOL_UNROLL
  for (int run = 0; run < 4; ++run)
    sum = sum + round_run(x[run], inverse, block.values + 16 * run), block.starts[run] = 0;
  const float whole = total(sum);
  block.scales[0] = whole == whole ? reach * (1.0f / 127) : whole;
  block.starts[0] = whole_or_zero(whole);
}

// For a file's own integers, which are small enough to need no limits on pairs or strands.
void quantise_unrotated(const float* values, Block& block) {
  for (int half = 0; half < 2; ++half) {
    const Vector x[2] = {Vector::at(values + 32 * half), Vector::at(values + 32 * half + 16)};
    const float peak = largest(maximum(magnitude(x[0]), magnitude(x[1]))), inverse = inverse_of(peak);
    float whole = 0;
    for (int i = 0; i < 2; ++i) {
      const float sum = total(round_run(x[i], inverse, block.values + 32 * half + 16 * i));
      block.starts[2 * half + i] = whole_or_zero(sum);
      whole += sum;
    }
    block.scales[half] = whole == whole ? peak * (1.0f / 127) : whole;
    block.masses[half] = -whole * block.scales[half];
  }
  finish_block(block, kLayouts[int(Format::kQ6_K)].offset);  // The others have minimums instead.
}

// A block is one long chain of dependent steps, so several go through each stage together.
void quantise(const Matrix& matrix, int first_group, int groups, int tokens, const float* values, size_t stride,
              Input output) {
  constexpr int kTogether = 16;
  const auto block_at = [&](int token, int group) {
    return static_cast<Block*>(output.data) + (first_group + group) * output.stride + token;
  };
  if (matrix.format >= Format::kQ4_0) {
    for (int token = 0; token < tokens; ++token) {
      for (int group = 0; group < groups; ++group) {
        quantise_unrotated(values + token * stride + group * kGroup, *block_at(token, group));
      }
    }
    return;
  }
  for (int token = 0, group = 0; token < tokens;) {
    Vector rotated[kTogether][4];
    Block* blocks[kTogether];
    float reaches[kTogether], inverses[kTogether];
    int count = 0;
    for (; count < kTogether && token < tokens; ++count) {
      rotate(matrix, first_group + group, values + token * stride + group * kGroup, rotated[count]);
      blocks[count] = block_at(token, group);
      if (++group == groups) group = 0, ++token;
    }
    for (int i = 0; i < count; ++i) {
      reaches[i] = reach_of<Limits::kInputs>(rotated[i], 4);
      inverses[i] = inverse_of(reaches[i]);
    }
    for (int i = 0; i < count; ++i) round_block(rotated[i], reaches[i], inverses[i], *blocks[i]);
    for (int i = 0; i < count; ++i) finish_block(*blocks[i], kLayouts[int(matrix.format)].offset);
  }
}
