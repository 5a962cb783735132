// The primitives in plain C++, one lane to a register.
#pragma once

constexpr int kLanes = 1;
constexpr int kIntPanels = 1, kIntTokens = 2, kFloatVectors = 1, kFloatRows = 2;
constexpr bool kUnsignedBytes = false;

using Floats = float;
using Ints = int32_t;
using Bytes = uint32_t;

template <class To, class From>
UNSPOOL_INLINE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

UNSPOOL_INLINE void prefetch(const void*) {}
UNSPOOL_INLINE Floats splat(float x) { return x; }
UNSPOOL_INLINE Floats load(const float* p) { return *p; }
UNSPOOL_INLINE Floats load(const Bfloat* p) { return same_bits<float>(uint32_t{p->bits} << 16); }
UNSPOOL_INLINE Floats load(const Half* p) {
  const uint32_t shifted = uint32_t{p->bits & 0x7fffu} << 13;
  const uint32_t special = shifted >= 0x0f800000 ? 0x7f800000 : 0;
  const uint32_t magnitude = same_bits<uint32_t>(same_bits<float>(shifted) * 0x1p112f) | special;
  return same_bits<float>(magnitude | uint32_t{p->bits & 0x8000u} << 16);
}
UNSPOOL_INLINE Floats load(const int8_t* p) { return *p; }
UNSPOOL_INLINE void store(float* p, Floats x) { *p = x; }
UNSPOOL_INLINE void store(Half* p, Floats x) {
  const uint32_t bits = same_bits<uint32_t>(x), magnitude = bits & 0x7fffffff;
  uint32_t half;
  if (magnitude >= 0x47800000) {
    half = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  } else if (magnitude < 0x38800000) {  // Adding 0.5 rounds to the spacing of subnormal halves.
    half = same_bits<uint32_t>(same_bits<float>(magnitude) + 0.5f) - 0x3f000000;
  } else {
    half = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  p->bits = static_cast<uint16_t>(half | (bits >> 16 & 0x8000));
}
UNSPOOL_INLINE Floats add(Floats a, Floats b) { return a + b; }
UNSPOOL_INLINE Floats sub(Floats a, Floats b) { return a - b; }
UNSPOOL_INLINE Floats mul(Floats a, Floats b) { return a * b; }
UNSPOOL_INLINE Floats divide(Floats a, Floats b) { return a / b; }
UNSPOOL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
UNSPOOL_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
UNSPOOL_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
UNSPOOL_INLINE Floats to_exponent(Floats x) { return same_bits<float>(same_bits<uint32_t>(x) << 23); }
template <int Distance>
UNSPOOL_INLINE Floats exchange(Floats x) {
  return x;
}
UNSPOOL_INLINE float first(Floats x) { return x; }
UNSPOOL_INLINE void store_rounded(int8_t* p, Floats x) {
  *p = static_cast<int8_t>(same_bits<uint32_t>(x + 0x1.8p23f) & 0xff);
}
// Rounds 32 floats from 0 to 255.
UNSPOOL_INLINE void store_unsigned(uint8_t* p, const Floats (&x)[32]) {
  for (int i = 0; i < 32; ++i) p[i] = static_cast<uint8_t>(same_bits<uint32_t>(x[i] + 0x1.8p23f) & 0xff);
}

UNSPOOL_INLINE Ints splat_int(int32_t x) { return x; }
UNSPOOL_INLINE Ints add_ints(Ints a, Ints b) { return a + b; }
UNSPOOL_INLINE Floats to_floats(Ints x) { return static_cast<float>(x); }
UNSPOOL_INLINE Bytes load_bytes(const void* p) {
  Bytes bytes;
  memcpy(&bytes, p, 4);
  return bytes;
}
UNSPOOL_INLINE Bytes splat_quad(const int8_t* p) { return load_bytes(p); }
UNSPOOL_INLINE void store_bytes(void* p, Bytes x) { memcpy(p, &x, 4); }
UNSPOOL_INLINE Bytes field(Bytes x, int shift, char mask) { return x >> shift & 0x01010101u * mask; }
template <int Shift>
UNSPOOL_INLINE Bytes join(Bytes low, Bytes high) {
  return low | high << Shift;
}
UNSPOOL_INLINE Bytes level(Bytes x) {
  Bytes levels = 0;
  for (int shift = 0; shift < 32; shift += 8) levels |= Bytes{kLevels[x >> shift & 15]} << shift;
  return levels;
}
template <int Offset>
UNSPOOL_INLINE Ints dot(Ints sum, Bytes weights, Bytes inputs) {
  // Products of 16 bits, which every CPU's baseline vector unit can multiply.
  for (int shift = 0; shift < 32; shift += 8) {
    sum += static_cast<int16_t>((static_cast<int>(weights >> shift & 255) - Offset) *
                                static_cast<int8_t>(inputs >> shift));
  }
  return sum;
}
