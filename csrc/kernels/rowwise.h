// Kernels that work on one token at a time: norms, quantisation, activations and rotary positions.
#pragma once

void normalise(const float* input, int size, const float* gain, const float* bias, float epsilon, bool centre,
               float* output) {
  if (centre) {
    Vector sum = 0.0f;
    for (int i = 0; i < size; i += 16) sum = sum + Vector::at(input + i);
    const Vector mean = total(sum) / static_cast<float>(size);
    for (int i = 0; i < size; i += 16) (Vector::at(input + i) - mean).put(output + i);
    for (int i = size; i % 16; ++i) output[i] = 0;
    input = output;
  }
  Vector squares = 0.0f;
  for (int i = 0; i < size; i += 16) squares = fused(Vector::at(input + i), Vector::at(input + i), squares);
  const Vector scale = 1 / sqrtf(total(squares) / static_cast<float>(size) + epsilon);
  for (int i = 0; i < size; i += 16) {
    Vector scaled = Vector::at(input + i) * scale;
    if (gain) scaled = scaled * Vector::at(gain + i);
    (bias ? scaled + Vector::at(bias + i) : scaled).put(output + i);
  }
}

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

// The magnitude that becomes code 127: the peak, or more where a pair or a strand would pass its limit.
UNSPOOL_INLINE float reach_of(const Vector (&x)[4]) {
  Vector peaks = 0.0f, energies = 0.0f;
  UNSPOOL_UNROLL
  for (int i = 0; i < 4; ++i) {
    peaks = maximum(peaks, maximum(magnitude(x[i]), magnitude(fused(exchanged<1>(x[i]), kPairShare, x[i]))));
  }
  const float peak = largest(peaks);
  if (!(peak > 1e-30f)) return peak;
  const Vector inverse = 1 / peak;  // The squares themselves could overflow or vanish.
  UNSPOOL_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Vector unit = x[i] * inverse;
    Vector energy = unit * unit;
    energy = energy + exchanged<8>(energy);
    energy = energy + exchanged<4>(energy);
    energies = maximum(energies, energy + exchanged<1>(energy));
  }
  const float excess = sqrtf(first(maximum(energies, exchanged<2>(energies)).parts[0])) * (127 / kStrandLength);
  return peak * (excess > 1 ? excess : 1);
}

UNSPOOL_INLINE void round_block(const Vector (&x)[4], float reach, float inverse, Block& block) {
  Vector sum = 0.0f;
  UNSPOOL_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Vector rounded = (x[i] * inverse + 0x1.8p23f) - 0x1.8p23f;
    UNSPOOL_EACH_PART store_rounded(block.values + 16 * i + part * kLanes, rounded.parts[part]);
    sum = sum + rounded;
  }
  const float whole = total(sum);
  const bool finite = whole == whole;
  block.scale = finite ? reach * (1.0f / 127) : whole;
  block.sum = finite ? static_cast<int32_t>(whole) : 0;
}

// A block is one long chain of dependent steps, so several go through each stage together.
void quantise(const Matrix& matrix, int first_group, int groups, int tokens, const float* values, size_t stride,
              Input output) {
  constexpr int kTogether = 16;
  const int offset = matrix.format == Format::kInt4 ? Int4::kOffset : Int8::kOffset;
  for (int token = 0, group = 0; token < tokens;) {
    Vector rotated[kTogether][4];
    Block* blocks[kTogether];
    float reaches[kTogether], inverses[kTogether];
    int count = 0;
    for (; count < kTogether && token < tokens; ++count) {
      rotate(matrix, first_group + group, values + token * stride + group * kGroup, rotated[count]);
      blocks[count] = static_cast<Block*>(output.data) + (first_group + group) * output.stride + token;
      if (++group == groups) group = 0, ++token;
    }
    for (int i = 0; i < count; ++i) {
      reaches[i] = reach_of(rotated[i]);
      inverses[i] = reaches[i] > 1e-30f ? 127 / reaches[i] : 0.0f;
    }
    for (int i = 0; i < count; ++i) round_block(rotated[i], reaches[i], inverses[i], *blocks[i]);
    for (int i = 0; i < count; ++i) finish_block(*blocks[i], offset);
  }
}

UNSPOOL_INLINE Vector times_sigmoid(const Vector& x, const Vector& of) {
  return x / (exponential(minimum(80.0f, Vector(0.0f) - of)) + 1.0f);
}

// x times the normal distribution function, by formula 7.1.26 of Abramowitz and Stegun for erfc.
UNSPOOL_INLINE Vector gelu(const Vector& x) {
  const Vector size = magnitude(x), z = size * 0.70710678f;
  const Vector t = Vector(1.0f) / fused(z, 0.3275911f, 1.0f);
  Vector series = fused(t, 1.061405429f, -1.453152027f);
  series = fused(series, t, 1.421413741f);
  series = fused(series, t, -0.284496736f);
  series = fused(series, t, 0.254829592f);
  return maximum(0.0f, x) - size * 0.5f * series * t * exponential(Vector(0.0f) - z * z);
}

// The gate of gpt-oss.
void clamped_swiglu(const Activation& activation, float* gates, const float* factors, int size) {
  for (int i = 0; i < size; i += 16) {
    const Vector gate = minimum(activation.limit, Vector::at(gates + i));
    const Vector factor = maximum(-activation.limit, minimum(activation.limit, Vector::at(factors + i)));
    (times_sigmoid(gate, gate * activation.alpha) * (factor + 1.0f)).put(gates + i);
  }
}

void activate(const Activation& activation, float* values, const float* factors, int size) {
  for (int i = 0; i < size; i += 16) {
    Vector x = Vector::at(values + i);
    switch (activation.kind) {
      case Activation::kSilu:
        x = times_sigmoid(x, x);
        break;
      case Activation::kGeluTanh:  // (1 + tanh u) / 2 is the sigmoid of 2u.
        x = times_sigmoid(x, x * fused(x * x, 1.59576912f * 0.044715f, 1.59576912f));
        break;
      case Activation::kGelu:
        x = gelu(x);
        break;
      case Activation::kRelu:
        x = maximum(0.0f, x);
        break;
      case Activation::kSquaredRelu:
        x = maximum(0.0f, x) * x;
        break;
      case Activation::kSigmoid:
        x = times_sigmoid(1.0f, x);
        break;
      case Activation::kClampedSwiglu:
        return clamped_swiglu(activation, values, factors, size);
    }
    (factors ? x * Vector::at(factors + i) : x).put(values + i);
  }
}

void soft_cap(float* values, float cap, int size) {
  for (int i = 0; i < size; i += 16) {
    (times_sigmoid(2 * cap, Vector::at(values + i) * (2 / cap)) - cap).put(values + i);
  }
}

void scale_add(const float* values, float factor, const float* addend, int size, float* output) {
  for (int i = 0; i < size; i += 16) {
    const Vector x = Vector::at(values + i);
    (addend ? fused(x, factor, Vector::at(addend + i)) : x * factor).put(output + i);
  }
}

void rotate_pairs(float* values, const float* cosines, const float* sines, int pairs) {
  int i = 0;
  for (; i + 16 <= pairs; i += 16) {
    const Vector a = Vector::at(values + i), b = Vector::at(values + pairs + i);
    const Vector cosine = Vector::at(cosines + i), sine = Vector::at(sines + i);
    (a * cosine - b * sine).put(values + i);
    (b * cosine + a * sine).put(values + pairs + i);
  }
  for (; i < pairs; ++i) {
    const float a = values[i], b = values[pairs + i];
    values[i] = a * cosines[i] - b * sines[i];
    values[pairs + i] = b * cosines[i] + a * sines[i];
  }
}
