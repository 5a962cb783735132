// Kernels that work on one token at a time: norms, activations and rotary positions.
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
