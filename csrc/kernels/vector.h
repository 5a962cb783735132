// Sixteen floats, in as many registers as the CPU family needs.
//
// Every family works on the same sixteen lanes in the same order, so those with fused multiply-add agree bit for bit.
#pragma once

constexpr int kParts = 16 / kLanes;

#define UNSPOOL_EACH_PART UNSPOOL_UNROLL_PARTS for (int part = 0; part < kParts; ++part)

struct Vector {
  Floats parts[kParts];

  Vector() = default;
  UNSPOOL_INLINE Vector(float x) { UNSPOOL_EACH_PART parts[part] = splat(x); }
  template <class T>
  UNSPOOL_INLINE static Vector at(const T* p) {
    Vector v;
    UNSPOOL_EACH_PART v.parts[part] = load(p + part * kLanes);
    return v;
  }
  template <class T>
  UNSPOOL_INLINE void put(T* p) const {
    UNSPOOL_EACH_PART store(p + part * kLanes, parts[part]);
  }
};

#define UNSPOOL_LANEWISE(name, primitive)                                      \
  UNSPOOL_INLINE Vector name(const Vector& a, const Vector& b) {               \
    Vector v;                                                                  \
    UNSPOOL_EACH_PART v.parts[part] = primitive(a.parts[part], b.parts[part]); \
    return v;                                                                  \
  }
UNSPOOL_LANEWISE(operator+, add)
UNSPOOL_LANEWISE(operator-, sub)
UNSPOOL_LANEWISE(operator*, mul)
UNSPOOL_LANEWISE(operator/, divide)
// These two keep a NaN in their second argument.
UNSPOOL_LANEWISE(maximum, larger)
UNSPOOL_LANEWISE(minimum, smaller)

UNSPOOL_INLINE Vector fused(const Vector& a, const Vector& b, const Vector& c) {
  Vector v;
  UNSPOOL_EACH_PART v.parts[part] = mul_add(a.parts[part], b.parts[part], c.parts[part]);
  return v;
}

UNSPOOL_INLINE Vector as_vector(const Ints* sums) {
  Vector value;
  UNSPOOL_EACH_PART value.parts[part] = to_floats(sums[part]);
  return value;
}

UNSPOOL_INLINE Vector magnitude(const Vector& x) { return maximum(Vector(0.0f) - x, x); }

// Lane i takes lane i ^ Distance.
template <int Distance>
UNSPOOL_INLINE Vector exchanged(const Vector& x) {
  Vector v;
  UNSPOOL_EACH_PART {
    if constexpr (Distance < kLanes) {
      v.parts[part] = exchange<Distance>(x.parts[part]);
    } else {
      v.parts[part] = x.parts[part ^ (Distance / kLanes)];
    }
  }
  return v;
}

UNSPOOL_INLINE float total(Vector x) {
  x = x + exchanged<8>(x);
  x = x + exchanged<4>(x);
  x = x + exchanged<2>(x);
  return first((x + exchanged<1>(x)).parts[0]);
}

UNSPOOL_INLINE float largest(Vector x) {
  x = maximum(x, exchanged<8>(x));
  x = maximum(x, exchanged<4>(x));
  x = maximum(x, exchanged<2>(x));
  return first(maximum(x, exchanged<1>(x)).parts[0]);
}

// e^x to about 2e-7, for x up to 80. The floor keeps later products clear of subnormals, which are slow. NaN stays NaN.
UNSPOOL_INLINE Vector exponential(Vector x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Leaves the biased exponent in the low bits.
  x = maximum(-60.0f, x);
  Vector power = fused(x, 1.44269504f, kRounder);
  const Vector whole = power - kRounder;
  const Vector rest = fused(whole, 2.12194440e-4f, fused(whole, -0.693359375f, x));  // Less ln 2, in two parts.
  Vector series = fused(rest, 1.0f / 720, 1.0f / 120);
  series = fused(series, rest, 1.0f / 24);
  series = fused(series, rest, 1.0f / 6);
  series = fused(series, rest, 0.5f);
  series = fused(series, rest, 1.0f);
  series = fused(series, rest, 1.0f);
  UNSPOOL_EACH_PART power.parts[part] = to_exponent(power.parts[part]);
  return series * power;
}

// A prefetch may point past the end of an array, where pointer arithmetic may not.
UNSPOOL_INLINE uintptr_t address(const void* p) { return reinterpret_cast<uintptr_t>(p); }
UNSPOOL_INLINE void fetch(uintptr_t where) { prefetch(reinterpret_cast<const void*>(where)); }
// Server CPUs keep more requests in flight for their second level of cache than for their first.
UNSPOOL_INLINE void fetch_far(uintptr_t where) {
#if defined(UNSPOOL_AVX512) || defined(UNSPOOL_AVX512_VNNI)
  _mm_prefetch(reinterpret_cast<const char*>(where), _MM_HINT_T1);
#else
  fetch(where);
#endif
}

// Prefetches that are spread through the arithmetic: a burst of them would only wait for free buffers.
struct Prefetcher {
  uintptr_t at;       // For a tile's first panel.
  size_t step, pace;  // From one panel to the next, and from one quad to the next.

  UNSPOOL_INLINE void fetch(int panel, int quad = 0) const { fetch_far(at + panel * step + quad * pace); }
  UNSPOOL_INLINE void advance(int quads) { at += quads * pace; }
};

// Hides where a pointer leads. Sums that do not fit in registers then stay in their place, where the compiler would
// copy them from one slot of the stack to another.
template <class T>
UNSPOOL_INLINE T* in_memory(T* p) {
#ifdef __GNUC__
  asm volatile("" : "+r"(p));
#endif
  return p;
}

// Hides a count, so that a loop up to it is not unrolled.
UNSPOOL_INLINE int rolled(int count) {
#ifdef __GNUC__
  if (count > 1) asm("" : "+r"(count));
#endif
  return count;
}

UNSPOOL_INLINE int least(int a, int b) { return a < b ? a : b; }
UNSPOOL_INLINE int most(int a, int b) { return a > b ? a : b; }

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(Count<count>()), for a count from 1 to Most.
template <int Most, class Body>
UNSPOOL_INLINE void with_count(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body(Count<Most>());
}

// sums[r][v] += left[r][k] * right[v][k] for k from 0 to steps, in that order: the heart of every float product.
// `ahead` is where to prefetch for each of `right`.
template <int Rows, int Vectors, class T>
UNSPOOL_INLINE void add_products(Vector (&sums)[Rows][Vectors], const float* left, size_t left_stride,
                                 const T* const (&right)[Vectors], size_t right_stride, int steps,
                                 const uintptr_t (&ahead)[Vectors]) {
  if constexpr (Vectors > kFloatVectors) {  // Few rows: the registers hold their factors, and not all of `right`.
    for (int k = 0; k < steps; ++k) {
      Floats factors[Rows];
      UNSPOOL_UNROLL
      for (int r = 0; r < Rows; ++r) factors[r] = splat(left[r * left_stride + k]);
      UNSPOOL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        fetch(ahead[v] + k * right_stride * sizeof(T));
        UNSPOOL_EACH_PART {
          const Floats loaded = load(right[v] + k * right_stride + part * kLanes);
          UNSPOOL_UNROLL
          for (int r = 0; r < Rows; ++r) sums[r][v].parts[part] = mul_add(factors[r], loaded, sums[r][v].parts[part]);
        }
      }
    }
    return;
  }
  for (int k = 0; k < steps; ++k) {
    Vector loaded[Vectors];
    UNSPOOL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      loaded[v] = Vector::at(right[v] + k * right_stride);
      fetch_far(ahead[v] + k * right_stride * sizeof(T));
    }
    UNSPOOL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vector factor = left[r * left_stride + k];
      UNSPOOL_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = fused(factor, loaded[v], sums[r][v]);
    }
  }
}

#define UNSPOOL_EACH_CELL(rows, columns)        \
  UNSPOOL_UNROLL                                \
  for (int r = 0; r < rows; ++r) UNSPOOL_UNROLL \
  for (int c = 0; c < columns; ++c)
