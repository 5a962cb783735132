// The primitives for 64-bit Arm with the dot-product extension.
#pragma once

constexpr int kLanes = 4;
constexpr int kIntPanels = 1, kIntTokens = 4, kFloatVectors = 1, kFloatRows = 5;
constexpr bool kUnsignedBytes = false;

using Floats = float32x4_t;
using Ints = int32x4_t;
using Bytes = uint8x16_t;

UNSPOOL_INLINE void prefetch(const void* p) { __builtin_prefetch(p); }
UNSPOOL_INLINE Floats splat(float x) { return vdupq_n_f32(x); }
UNSPOOL_INLINE Floats load(const float* p) { return vld1q_f32(p); }
UNSPOOL_INLINE Floats load(const Bfloat* p) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&p->bits), 16)); }
UNSPOOL_INLINE Floats load(const Half* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&p->bits))); }
UNSPOOL_INLINE Floats load(const int8_t* p) {
  int32_t quad;
  memcpy(&quad, p, 4);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(quad))))));
}
UNSPOOL_INLINE void store(float* p, Floats x) { vst1q_f32(p, x); }
UNSPOOL_INLINE void store(Half* p, Floats x) { vst1_u16(&p->bits, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
UNSPOOL_INLINE Floats add(Floats a, Floats b) { return vaddq_f32(a, b); }
UNSPOOL_INLINE Floats sub(Floats a, Floats b) { return vsubq_f32(a, b); }
UNSPOOL_INLINE Floats mul(Floats a, Floats b) { return vmulq_f32(a, b); }
UNSPOOL_INLINE Floats divide(Floats a, Floats b) { return vdivq_f32(a, b); }
UNSPOOL_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
UNSPOOL_INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
UNSPOOL_INLINE Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
UNSPOOL_INLINE Floats to_exponent(Floats x) { return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23)); }
template <int Distance>
UNSPOOL_INLINE Floats exchange(Floats x) {
  return Distance == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2);
}
UNSPOOL_INLINE float first(Floats x) { return vgetq_lane_f32(x, 0); }
UNSPOOL_INLINE void store_rounded(int8_t* p, Floats x) {
  const int16x4_t shorts = vmovn_s32(vcvtnq_s32_f32(x));
  const int32_t quad = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
  memcpy(p, &quad, 4);
}
UNSPOOL_INLINE void store_unsigned(uint8_t* p, const Floats (&x)[8]) {
  const auto shorts = [&](int i) { return vqmovun_s32(vcvtnq_s32_f32(x[i])); };
  for (int i = 0; i < 8; i += 2) vst1_u8(p + 4 * i, vmovn_u16(vcombine_u16(shorts(i), shorts(i + 1))));
}

UNSPOOL_INLINE Ints splat_int(int32_t x) { return vdupq_n_s32(x); }
UNSPOOL_INLINE Ints add_ints(Ints a, Ints b) { return vaddq_s32(a, b); }
UNSPOOL_INLINE Floats to_floats(Ints x) { return vcvtq_f32_s32(x); }
UNSPOOL_INLINE Bytes load_bytes(const void* p) { return vld1q_u8(static_cast<const uint8_t*>(p)); }
UNSPOOL_INLINE Bytes splat_quad(const int8_t* p) {
  uint32_t quad;
  memcpy(&quad, p, 4);
  return vreinterpretq_u8_u32(vdupq_n_u32(quad));
}
UNSPOOL_INLINE void store_bytes(void* p, Bytes x) { vst1q_u8(static_cast<uint8_t*>(p), x); }
UNSPOOL_INLINE Bytes field(Bytes x, int shift, char mask) {
  return vandq_u8(shift ? vshlq_u8(x, vdupq_n_s8(static_cast<int8_t>(-shift))) : x, vdupq_n_u8(mask));
}
template <int Shift>
UNSPOOL_INLINE Bytes join(Bytes low, Bytes high) {
  return vorrq_u8(low, vshlq_n_u8(high, Shift));
}
UNSPOOL_INLINE Bytes level(Bytes x) { return vqtbl1q_u8(vld1q_u8(kLevels), x); }
template <int Offset>
UNSPOOL_INLINE Ints dot(Ints sum, Bytes weights, Bytes inputs) {
  if constexpr (Offset == 128) weights = veorq_u8(weights, vdupq_n_u8(128));  // sdot takes signed bytes.
  return vdotq_s32(sum, vreinterpretq_s8_u8(weights), vreinterpretq_s8_u8(inputs));
}
