// Asks the CPU and the operating system which instructions may be used.
#include "kernels/dispatch.h"

#include <stdexcept>

#if defined(UNSPOOL_HAS_AVX2) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(UNSPOOL_HAS_AVX2)
#include <cpuid.h>
#elif defined(UNSPOOL_HAS_NEON_DOT) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(UNSPOOL_HAS_NEON_DOT) && defined(_WIN32)
#include <windows.h>
#endif

namespace unspool {

#define UNSPOOL_DECLARE(family)  \
  namespace family {             \
  extern const Kernels kKernels; \
  }
UNSPOOL_DECLARE(portable)
UNSPOOL_DECLARE(avx2)
UNSPOOL_DECLARE(avx_vnni)
UNSPOOL_DECLARE(avx512)
UNSPOOL_DECLARE(avx512_vnni)
UNSPOOL_DECLARE(neon_dot)

namespace {

#if defined(UNSPOOL_HAS_AVX2)
struct Leaf {
  unsigned a, b, c, d;
};

Leaf cpuid(int leaf, int subleaf) {
#ifdef _MSC_VER
  int r[4];
  __cpuidex(r, leaf, subleaf);
  return {unsigned(r[0]), unsigned(r[1]), unsigned(r[2]), unsigned(r[3])};
#else
  Leaf r;
  __cpuid_count(leaf, subleaf, r.a, r.b, r.c, r.d);
  return r;
#endif
}

// The registers that the operating system saves.
unsigned saved_state() {
#if defined(_MSC_VER) && !defined(__clang__)
  return static_cast<unsigned>(_xgetbv(0));
#else
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool all(unsigned word, std::initializer_list<int> bits) {
  for (int bit : bits) {
    if (!(word >> bit & 1)) return false;
  }
  return true;
}

void add_tuned(std::vector<Family>& families) {
  // FMA, OSXSAVE, AVX and F16C; then the XMM and YMM state; then AVX2.
  if (cpuid(0, 0).a < 7 || !all(cpuid(1, 0).c, {12, 27, 28, 29}) || !all(saved_state(), {1, 2})) return;
  const Leaf features = cpuid(7, 0);
  if (!all(features.b, {5})) return;
  // AVX-512 F, DQ, BW and VL; the mask and ZMM state; VNNI.
  [[maybe_unused]] const bool wide = all(features.b, {16, 17, 30, 31}) && all(saved_state(), {5, 6, 7});
#ifdef UNSPOOL_HAS_AVX512_VNNI
  if (wide && all(features.c, {11})) families.push_back({"avx512_vnni", &avx512_vnni::kKernels});
#endif
#ifdef UNSPOOL_HAS_AVX_VNNI
  if (features.a >= 1 && all(cpuid(7, 1).a, {4})) families.push_back({"avx_vnni", &avx_vnni::kKernels});
#endif
#ifdef UNSPOOL_HAS_AVX512
  if (wide) families.push_back({"avx512", &avx512::kKernels});
#endif
  families.push_back({"avx2", &avx2::kKernels});
}
#elif defined(UNSPOOL_HAS_NEON_DOT)
bool has_dot_product() {
#if defined(__APPLE__)
  return true;  // Every Arm Mac has it.
#elif defined(__linux__)
  return getauxval(AT_HWCAP) >> 20 & 1;  // HWCAP_ASIMDDP
#elif defined(_WIN32)
  return IsProcessorFeaturePresent(43);  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
#else
  return false;
#endif
}

void add_tuned(std::vector<Family>& families) {
  if (has_dot_product()) families.push_back({"neon_dot", &neon_dot::kKernels});
}
#else
void add_tuned(std::vector<Family>&) {}
#endif

}  // namespace

const std::vector<Family>& usable_families() {
  static const std::vector<Family> families = [] {
    std::vector<Family> found;
    add_tuned(found);
    found.push_back({"portable", &portable::kKernels});
    return found;
  }();
  return families;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Family& family : usable_families()) {
    if (family.name == name) return *family.kernels;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

}  // namespace unspool
