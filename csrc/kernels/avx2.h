// The primitives for AVX2 with FMA and F16C, with or without AVX-VNNI.
#pragma once

constexpr int kLanes = 8;
#ifdef UNSPOOL_AVX_VNNI
constexpr int kIntPanels = 1, kIntTokens = 6;
#else
constexpr int kIntPanels = 1, kIntTokens = 8;
#endif
constexpr int kFloatVectors = 1, kFloatRows = 6;
constexpr bool kUnsignedBytes = true;

using Floats = __m256;
using Ints = __m256i;
using Bytes = __m256i;

UNSPOOL_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }

UNSPOOL_INLINE void prefetch(const void* p) { _mm_prefetch(static_cast<const char*>(p), _MM_HINT_T0); }
UNSPOOL_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
UNSPOOL_INLINE Floats load(const float* p) { return _mm256_loadu_ps(p); }
UNSPOOL_INLINE Floats load(const Bfloat* p) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(p)), 16));
}
UNSPOOL_INLINE Floats load(const Half* p) { return _mm256_cvtph_ps(load_128(p)); }
UNSPOOL_INLINE Floats load(const int8_t* p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))));
}
UNSPOOL_INLINE void store(float* p, Floats x) { _mm256_storeu_ps(p, x); }
UNSPOOL_INLINE void store(Half* p, Floats x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
UNSPOOL_INLINE Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
UNSPOOL_INLINE Floats sub(Floats a, Floats b) { return _mm256_sub_ps(a, b); }
UNSPOOL_INLINE Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
UNSPOOL_INLINE Floats divide(Floats a, Floats b) { return _mm256_div_ps(a, b); }
UNSPOOL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
UNSPOOL_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
UNSPOOL_INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
UNSPOOL_INLINE Floats to_exponent(Floats x) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23));
}
template <int Distance>
UNSPOOL_INLINE Floats exchange(Floats x) {
  if constexpr (Distance == 1) return _mm256_permute_ps(x, 0xb1);
  if constexpr (Distance == 2) return _mm256_permute_ps(x, 0x4e);
  return _mm256_permute2f128_ps(x, x, 1);
}
UNSPOOL_INLINE float first(Floats x) { return _mm256_cvtss_f32(x); }
UNSPOOL_INLINE void store_rounded(int8_t* p, Floats x) {
  const __m256i ints = _mm256_cvtps_epi32(x);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(p), _mm_packs_epi16(shorts, shorts));
}
UNSPOOL_INLINE void store_unsigned(uint8_t* p, const Floats (&x)[4]) {
  const auto shorts = [&](int i) { return _mm256_packs_epi32(_mm256_cvtps_epi32(x[i]), _mm256_cvtps_epi32(x[i + 1])); };
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);  // Packing works on each half apart.
  const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(shorts(0), shorts(2)), order);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), bytes);
}

UNSPOOL_INLINE Ints splat_int(int32_t x) { return _mm256_set1_epi32(x); }
UNSPOOL_INLINE Ints add_ints(Ints a, Ints b) { return _mm256_add_epi32(a, b); }
UNSPOOL_INLINE Floats to_floats(Ints x) { return _mm256_cvtepi32_ps(x); }
UNSPOOL_INLINE Bytes load_bytes(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
UNSPOOL_INLINE Bytes splat_quad(const void* p) {
  int32_t quad;
  memcpy(&quad, p, 4);
  return _mm256_set1_epi32(quad);
}
UNSPOOL_INLINE void store_bytes(void* p, Bytes x) { _mm256_storeu_si256(static_cast<__m256i*>(p), x); }
UNSPOOL_INLINE Bytes field(Bytes x, int shift, char mask) {
  return _mm256_and_si256(_mm256_srli_epi32(x, shift), _mm256_set1_epi8(mask));
}
template <int Shift>
UNSPOOL_INLINE Bytes join(Bytes low, Bytes high) {
  return _mm256_or_si256(low, _mm256_slli_epi32(high, Shift));
}
UNSPOOL_INLINE Bytes level(Bytes x) { return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(kLevels)), x); }
#ifdef UNSPOOL_AVX_VNNI
template <int Offset>
UNSPOOL_INLINE Ints dot(Ints sum, Bytes weights, Bytes inputs) {
#ifdef UNSPOOL_GCC
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));  // See avx512.h.
  return sum;
#else
  return _mm256_dpbusd_avx_epi32(sum, weights, inputs);
#endif
}
#else
UNSPOOL_INLINE Ints pair_products(Bytes weights, Bytes inputs) { return _mm256_maddubs_epi16(weights, inputs); }
UNSPOOL_INLINE Ints add_shorts(Ints a, Ints b) { return _mm256_add_epi16(a, b); }
UNSPOOL_INLINE Ints widen_pairs(Ints x) { return _mm256_madd_epi16(x, _mm256_set1_epi16(1)); }
#endif
