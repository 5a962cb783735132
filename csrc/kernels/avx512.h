// The primitives for AVX-512, with or without VNNI.
#pragma once

constexpr int kLanes = 16;
#ifdef UNSPOOL_AVX512_VNNI
constexpr int kIntPanels = 4, kIntTokens = 6;
#else
constexpr int kIntPanels = 1, kIntTokens = 8;
#endif
constexpr int kFloatVectors = 4, kFloatRows = 6;
constexpr bool kUnsignedBytes = true;

using Floats = __m512;
using Ints = __m512i;
using Bytes = __m512i;

UNSPOOL_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
UNSPOOL_INLINE __m256i load_256(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }

UNSPOOL_INLINE void prefetch(const void* p) { _mm_prefetch(static_cast<const char*>(p), _MM_HINT_T0); }
UNSPOOL_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
UNSPOOL_INLINE Floats load(const float* p) { return _mm512_loadu_ps(p); }
UNSPOOL_INLINE Floats load(const Bfloat* p) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_256(p)), 16));
}
UNSPOOL_INLINE Floats load(const Half* p) { return _mm512_cvtph_ps(load_256(p)); }
UNSPOOL_INLINE Floats load(const int8_t* p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_128(p))); }
UNSPOOL_INLINE void store(float* p, Floats x) { _mm512_storeu_ps(p, x); }
UNSPOOL_INLINE void store(Half* p, Floats x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
UNSPOOL_INLINE Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
UNSPOOL_INLINE Floats sub(Floats a, Floats b) { return _mm512_sub_ps(a, b); }
UNSPOOL_INLINE Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
UNSPOOL_INLINE Floats divide(Floats a, Floats b) { return _mm512_div_ps(a, b); }
UNSPOOL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
UNSPOOL_INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
UNSPOOL_INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
UNSPOOL_INLINE Floats to_exponent(Floats x) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23));
}
template <int Distance>
UNSPOOL_INLINE Floats exchange(Floats x) {
  if constexpr (Distance == 1) return _mm512_permute_ps(x, 0xb1);
  if constexpr (Distance == 2) return _mm512_permute_ps(x, 0x4e);
  if constexpr (Distance == 4) return _mm512_shuffle_f32x4(x, x, 0xb1);
  return _mm512_shuffle_f32x4(x, x, 0x4e);
}
UNSPOOL_INLINE float first(Floats x) { return _mm512_cvtss_f32(x); }
UNSPOOL_INLINE void store_rounded(int8_t* p, Floats x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(x)));
}
UNSPOOL_INLINE void store_unsigned(uint8_t* p, const Floats (&x)[2]) {
  for (int i = 0; i < 2; ++i) store_rounded(reinterpret_cast<int8_t*>(p) + 16 * i, x[i]);  // It keeps the low bytes.
}

UNSPOOL_INLINE Ints splat_int(int32_t x) { return _mm512_set1_epi32(x); }
UNSPOOL_INLINE Ints add_ints(Ints a, Ints b) { return _mm512_add_epi32(a, b); }
UNSPOOL_INLINE Floats to_floats(Ints x) { return _mm512_cvtepi32_ps(x); }
UNSPOOL_INLINE Bytes load_bytes(const void* p) { return _mm512_loadu_si512(p); }
UNSPOOL_INLINE Bytes splat_quad(const void* p) {
  int32_t quad;
  memcpy(&quad, p, 4);
  return _mm512_set1_epi32(quad);
}
UNSPOOL_INLINE void store_bytes(void* p, Bytes x) { _mm512_storeu_si512(p, x); }
UNSPOOL_INLINE Bytes field(Bytes x, int shift, char mask) {
  return _mm512_and_si512(_mm512_srli_epi32(x, shift), _mm512_set1_epi8(mask));
}
template <int Shift>
UNSPOOL_INLINE Bytes join(Bytes low, Bytes high) {
  return _mm512_or_si512(low, _mm512_slli_epi32(high, Shift));
}
UNSPOOL_INLINE Bytes level(Bytes x) { return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(kLevels)), x); }
#ifdef UNSPOOL_AVX512_VNNI
template <int Offset>
UNSPOOL_INLINE Ints dot(Ints sum, Bytes weights, Bytes inputs) {
#ifdef UNSPOOL_GCC
  // With the intrinsic, GCC 12 copies every sum to another register and back in each turn of the loop.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
#else
  return _mm512_dpbusd_epi32(sum, weights, inputs);
#endif
}
#else
UNSPOOL_INLINE Ints pair_products(Bytes weights, Bytes inputs) { return _mm512_maddubs_epi16(weights, inputs); }
UNSPOOL_INLINE Ints add_shorts(Ints a, Ints b) { return _mm512_add_epi16(a, b); }
UNSPOOL_INLINE Ints widen_pairs(Ints x) { return _mm512_madd_epi16(x, _mm512_set1_epi16(1)); }
#endif
