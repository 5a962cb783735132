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
        state_(builder.cache.add_state(size_t(channels) * (taps_ - 1))),
        log_(builder.cache.add_to_log(taps_ > 1 ? channels : 0)) {}

  // One token's output. `inputs` has a row for each token of the pass.
  void apply(const Pass& pass, const Table& inputs, int row, float* output) const {
    const Run& run = *pass.tokens[row].run;
    const float* taps[kMostTaps];
    for (int tap = 0; tap < taps_; ++tap) taps[tap] = input(inputs, run, row - run.row - (taps_ - 1) + tap);
    pass.kernels.convolve(taps, taps_, weights_, padded(channels_, kGroup), bias_, channels_, output);
  }

  // Stores a run's last sure inputs, and logs those of its drafts. All its tokens must have been through `apply`.
  void save(const Table& inputs, const Run& run) const {
    const StateUpdate& update = run.update;
    for (int slot = 0; update.sure && slot < taps_ - 1; ++slot) {
      const float* kept = input(inputs, run, update.sure - (taps_ - 1) + slot);
      std::copy_n(kept, channels_, update.to + state_ + size_t(slot) * channels_);
    }
    for (int token = update.sure; taps_ > 1 && token < run.count; ++token) {
      std::copy_n(inputs[run.row + token], channels_, update.new_entry(token) + log_);
    }
  }

 private:
  static constexpr int kMostTaps = 64;

  // Index 0 is the run's first token. Before it come the logged drafts, and before those the inputs in the state.
  const float* input(const Table& inputs, const Run& run, int index) const {
    if (index >= 0) return inputs[run.row + index];
    const int logged = index + run.update.logged;
    if (logged >= 0) return run.update.entry(logged) + log_;
    return run.update.from + state_ + size_t(logged + taps_ - 1) * channels_;
  }

  const int channels_, taps_;
  const float* const weights_;
  const float* const bias_;
  const size_t state_, log_;
};

}  // namespace unspool
