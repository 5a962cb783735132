// The kernels of one CPU family. The build compiles this file once for each, over that family's primitives.
//
// Everything has internal linkage and no standard-library template is used, so that no code is shared between families.
#include <math.h>
#include <string.h>

#include "kernels/api.h"

#if defined(UNSPOOL_NEON_DOT)
#include <arm_neon.h>
#elif !defined(UNSPOOL_PORTABLE)
#include <immintrin.h>
#endif

#if defined(__GNUC__) && !defined(__clang__)
#define UNSPOOL_GCC
#endif

// Tiles live in registers only if their loops are unrolled. With the sanitizers' checks, that takes minutes to compile.
#if defined(__GNUC__) && !defined(UNSPOOL_SANITIZE)
#define UNSPOOL_INLINE inline __attribute__((always_inline))
#define UNSPOOL_OUTLINE __attribute__((noinline))
#define UNSPOOL_UNROLL _Pragma("GCC unroll 16")
#define UNSPOOL_ROLLED _Pragma("GCC unroll 1")
#else
#define UNSPOOL_INLINE inline
#define UNSPOOL_OUTLINE
#define UNSPOOL_UNROLL
#define UNSPOOL_ROLLED
#endif

#ifdef UNSPOOL_PORTABLE
#define UNSPOOL_UNROLL_PARTS UNSPOOL_ROLLED  // Left as loops, for the compiler to vectorise.
#else
#define UNSPOOL_UNROLL_PARTS UNSPOOL_UNROLL
#endif

namespace unspool {
namespace {

struct Half {
  uint16_t bits;
};
struct Bfloat {
  uint16_t bits;
};

// A family's header gives:
//   kLanes                          floats in a register
//   kIntTokens, kIntPanels          the largest integer tile that fits its registers
//   kFloatRows, kFloatVectors       the largest float tile
//   kUnsignedBytes                  whether `dot` leaves the offset of 8-bit weights in its sum
// and the functions that portable.h spells out. Without VNNI, x86 has no `dot`: short_sums.h does its work.
#if defined(UNSPOOL_AVX512) || defined(UNSPOOL_AVX512_VNNI)
#include "kernels/avx512.h"
#elif defined(UNSPOOL_AVX2) || defined(UNSPOOL_AVX_VNNI)
#include "kernels/avx2.h"
#elif defined(UNSPOOL_NEON_DOT)
#include "kernels/neon.h"
#else
#include "kernels/portable.h"
#endif

#include "kernels/vector.h"
// These build on vector.h.
#include "kernels/attend.h"
#include "kernels/recur.h"
#if defined(UNSPOOL_AVX2) || defined(UNSPOOL_AVX512)
#include "kernels/short_sums.h"
#else
#include "kernels/wide_sums.h"
#endif
// And these on the sums.
#include "kernels/formats.h"
#include "kernels/multiply.h"
#include "kernels/quantise.h"
#include "kernels/rowwise.h"
// And this on them all.
#include "kernels/attend_int8.h"

}  // namespace

namespace UNSPOOL_FAMILY {
extern const Kernels kKernels = {
    kTwoStreams,  normalise,       quantise,    multiply, add_product, activate,    soft_cap, scale_add,
    rotate_pairs, store_key_value, store_query, attend,   merge,       rotate_head, convolve, recur};
}

}  // namespace unspool
