// How the kernels read each integer format. api.h describes the layouts.
#pragma once

// `quad` gives one register of unsigned codes. With kStarts, the Block's starts cancel their offset; kDotOffset is
// the offset that a family's `dot` may take off by itself.
struct Int8 {
  static constexpr int kSpan = kGroup, kDotOffset = 128;
  static constexpr bool kStarts = kUnsignedBytes;
  UNSPOOL_INLINE static Bytes quad(const uint8_t* group, int run, int index) {
    return load_bytes(group + 256 * run + 64 * index);
  }
};

// Codes of fewer bits, once each has been given a byte. The strands of ChainRuns runs add up within 16 bits.
template <int Span, bool Minimums, int ChainRuns>
struct Widened : Int8 {
  static constexpr int kSpan = Span, kDotOffset = 0, kChainRuns = ChainRuns;
  static constexpr bool kMinimums = Minimums, kStarts = !Minimums;
};

// What a group's spans are multiplied by, for one panel.
struct Factors {
  Vector scales[kGroup / 16], minimums[kGroup / 32];
};

// Two strands have 16 inputs. Those of a file's 4-bit codes reach 15 * 127 * 16. Rotated inputs keep to their length,
// so their magnitudes add up to 511 at most in a strand, and int6 reaches 32 * 511 * 2.
template <Format F>
using WideOf = Widened<kLayouts[int(F)].span, kLayouts[int(F)].offset == 0,
                       F == Format::kInt6 || F == Format::kQ4_0 || F == Format::kQ4_K ? 2 : 1>;

template <Format F>
struct Narrow : WideOf<F> {
  static constexpr Layout kLayout = kLayouts[int(F)];
  static constexpr int kGroupBytes = kLayout.bits * kGroup * kPanel / 8;
  static constexpr int kStripeBytes = kLayout.header_bytes + kLayout.stripe_groups * kGroupBytes;
  using Wide = WideOf<F>;

  UNSPOOL_INLINE static Bytes quad(const uint8_t* group, int run, int index) {
    const auto line = [&](int number) { return load_bytes(group + 64 * number); };
    if constexpr (kLayout.bits == 6) {
      if (index < 3) return field(line(3 * run + index), 0, 63);
      const Bytes low = join<0>(field(line(3 * run), 6, 3), field(line(3 * run + 1), 4, 3 << 2));
      return join<0>(low, field(line(3 * run + 2), 2, 3 << 4));
    }
    const Bytes low = field(line(2 * run + index / 2), index % 2 * 4, 15);
    if constexpr (kLayout.bits == 5) return join<4>(low, field(line(8 + run / 2), run % 2 * 4 + index, 1));
    return F == Format::kInt4 ? level(low) : low;
  }

  // `group` counts from the start of the stripe.
  UNSPOOL_INLINE static void read_factors(const uint8_t* header, int group, Factors& factors) {
    constexpr int kSpans = kGroup / kLayout.span;
    const Half* halves = reinterpret_cast<const Half*>(header);
    const int8_t* bytes = reinterpret_cast<const int8_t*>(header) + 64 * (1 + group);
    UNSPOOL_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      if constexpr (F == Format::kInt4 || F == Format::kInt6) {
        factors.scales[span] = Vector::at(reinterpret_cast<const Bfloat*>(header) + group * kPanel);
      } else if constexpr (F == Format::kQ4_0 || F == Format::kQ5_0) {
        factors.scales[span] = Vector::at(halves + span * kPanel);
        factors.minimums[span] = factors.scales[span] * float(1 << (kLayout.bits - 1));
      } else if constexpr (F == Format::kQ6_K) {
        factors.scales[span] = Vector::at(halves) * Vector::at(bytes + span * kPanel);
      } else {
        factors.scales[span] = Vector::at(halves) * Vector::at(bytes + 2 * span * kPanel);
        factors.minimums[span] = Vector::at(halves + kPanel) * Vector::at(bytes + (2 * span + 1) * kPanel);
      }
    }
  }
};
