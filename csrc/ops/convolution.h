// A causal depthwise convolution, which the recurrent operations begin with. Its state is its last inputs.
#pragma once

#include "ops/op.h"

namespace unspool {

class Convolution {
 public:
  // `channels` is a multiple of 16.
  Convolution(const Spec& spec, Builder& builder, int channels)
      : channels_(channels),
        taps_(spec.count("taps", kMostTaps)),
        weights_(builder.weights.vector(spec["weights"], channels, taps_)),
        bias_(builder.weights.optional_vector(spec.find("bias"), channels)),
        state_(builder.cache.add_state(size_t(channels) * (taps_ - 1))) {}

  // One token's output. `inputs` has a row for each token of the pass.
  void apply(const Pass& pass, const Table& inputs, int row, float* output) const {
    const Run& run = *pass.tokens[row].run;
    const float* state = run.spans[run.spans[0].count ? 0 : 1].from;
    const float* taps[kMostTaps];
    for (int tap = 0; tap < taps_; ++tap) taps[tap] = input(inputs, run.row, state, row - run.row + tap);
    pass.kernels.convolve(taps, taps_, weights_, padded(channels_, kGroup), bias_, channels_, output);
  }

  // Stores a run's last inputs. All its tokens must have been through `apply`.
  void save(const Table& inputs, const Run& run) const {
    for (const Span& span : run.spans) {
      for (int slot = 0; span.count && slot < taps_ - 1; ++slot) {
        const float* kept = input(inputs, run.row + span.first, span.from, span.count + slot);
        std::copy_n(kept, channels_, span.to + state_ + size_t(slot) * channels_);
      }
    }
  }

 private:
  static constexpr int kMostTaps = 64;

  // Counts through the inputs that a state holds, and on into those from `first_row`.
  const float* input(const Table& inputs, int first_row, const float* state, int index) const {
    return index < taps_ - 1 ? state + state_ + size_t(index) * channels_ : inputs[first_row + index - (taps_ - 1)];
  }

  const int channels_, taps_;
  const float* const weights_;
  const float* const bias_;
  const size_t state_;
};

}  // namespace unspool
