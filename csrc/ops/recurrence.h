// What Mamba-2 and the gated delta rule share: a convolution, and then a linear recurrence in each head.
#pragma once

#include <cmath>

#include "ops/convolution.h"

namespace unspool {

inline double softplus(double x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// The matrix `into` gives a token's queries, keys and values, which are convolved, then its output gates, and then
// numbers from which the operation makes each head's decay and rate. Every head is padded to a multiple of 16.
class Recurrence : public Op {
 public:
  void run(Pass& pass, const Source& source, const Target& target) const final {
    const Table projected = pass.project(source, in_);
    const Table work = pass.token_table(rates_at() + heads_);
    pass.each_row(pass.rows(), [&](int row, int) {
      convolution_.apply(pass, projected, row, work[row]);
      pass.kernels.activate(activation_, work[row], nullptr, gates_at());
      prepare(pass, projected[row] + decays_at(), work[row]);
      log_draft(*pass.tokens[row].run, row, work[row]);
    });
    const Table drafts_state = pass.thread_table(size_t(key_size_) * value_width_);
    // A run's first task stores the convolution's state.
    pass.pool.run(static_cast<int>(pass.runs.size()) * (heads_ + 1), [&](int task, int thread) {
      const Run& run = pass.runs[task / (heads_ + 1)];
      const int head = task % (heads_ + 1) - 1;
      head < 0 ? convolution_.save(projected, run) : recur(pass, run, head, work, drafts_state[thread]);
    });
    const Table values = pass.thread_table(heads_ * value_width_);
    const Inputs inputs = pass.inputs(out_, pass.rows());
    pass.each_row(pass.rows(), [&](int row, int thread) {
      finish(pass, work[row], projected[row] + gates_at(), values[thread]);
      pass.fill_row(inputs, row, values[thread], heads_ * value_size_);
    });
    pass.multiply(inputs, target);
  }

 protected:
  // `head_numbers` is how many numbers `into` gives for each head.
  Recurrence(const Spec& spec, Builder& builder, int head_numbers, bool delta_rule)
      : heads_(spec.count("heads", kMostHeads)),
        key_heads_(spec.count("key_heads", heads_)),
        key_size_(spec.count("key_size", kMostHeadSize)),
        value_size_(spec.count("value_size", kMostHeadSize)),
        key_width_(padded(key_size_, 16)),
        value_width_(padded(value_size_, 16)),
        log_decay_rates_(builder.weights.vector(spec["log_decay_rates"], heads_)),
        step_bias_(builder.weights.vector(spec["step_bias"], heads_)),
        delta_rule_(delta_rule),
        activation_(read_activation(spec["activation"])),
        in_(builder.weights.projection(spec["into"], decays_at() + head_numbers * padded(heads_, kPanel),
                                       builder.width)),
        out_(builder.weights.matrix(spec["out"], builder.width, heads_ * value_size_)),
        convolution_(spec["convolution"], builder, gates_at()),
        state_(builder.cache.add_state(size_t(heads_) * key_size_ * value_width_)),
        log_(builder.cache.add_to_log(logged_decays_at() + padded(2 * heads_, 16))) {
    require(heads_ % key_heads_ == 0, "these head counts");
    require(activation_.kind != Activation::kClampedSwiglu, "SwiGLU after a convolution");
  }

  // Completes a token's row of work, in which the queries, keys and values are in place.
  virtual void prepare(const Pass& pass, const float* numbers, float* work) const = 0;
  // Turns the heads' outputs into the input of `out`, without padding. It may change `work` and `gates`.
  virtual void finish(const Pass& pass, float* work, float* gates, float* result) const = 0;

  // A row of work is laid out like a row of `into`, with the heads' outputs where that has their gates.
  int keys_at() const { return key_heads_ * key_width_; }
  int values_at() const { return 2 * keys_at(); }
  int gates_at() const { return values_at() + heads_ * value_width_; }
  int decays_at() const { return gates_at() + heads_ * value_width_; }
  int rates_at() const { return decays_at() + heads_; }

  float decay(int head, double step) const {
    const double exponent = step * std::exp(double{log_decay_rates_[head]});
    return exponent > 60 ? 0 : static_cast<float>(std::exp(-exponent));  // Subnormals would be slow.
  }

  const int heads_, key_heads_, key_size_, value_size_, key_width_, value_width_;
  const float* const log_decay_rates_;
  const float* const step_bias_;

 private:
  // An entry of the log has a token's keys and values, and then its decays and rates.
  int logged_decays_at() const { return gates_at() - keys_at(); }

  void log_draft(const Run& run, int row, const float* work) const {
    if (float* entry = run.update.new_entry(row - run.row)) {
      std::copy(work + keys_at(), work + gates_at(), entry + log_);
      std::copy_n(work + decays_at(), 2 * heads_, entry + log_ + logged_decays_at());
    }
  }

  // The state after drafts goes to `scratch`, and so never leaves the CPU's cache.
  void recur(const Pass& pass, const Run& run, int head, const Table& work, float* scratch) const {
    const StateUpdate& update = run.update;
    const size_t state = state_ + size_t(head) * key_size_ * value_width_;
    const int key = head / (heads_ / key_heads_) * key_width_, value = head * value_width_;
    const float* from = update.from + state;
    float* to = update.sure ? update.to + state : scratch;
    const auto advance = [&](int tokens, float* row, const float* keys, const float* decays) {
      if (tokens == 0) return;
      pass.kernels.recur({from, to, key_size_, value_width_, delta_rule_, tokens, work.stride, row + key, keys + key,
                          keys + keys_at() + value, decays + head, decays + heads_ + head, row + gates_at() + value});
      from = to;
    };
    float* const first = work[run.row];
    for (int index = 0; index < update.logged; ++index) {
      // Its output is not wanted, so it borrows the first new token's row, whose own output comes later.
      const float* entry = update.entry(index) + log_;
      advance(1, first, entry, entry + logged_decays_at());
    }
    advance(update.sure, first, first + keys_at(), first + decays_at());
    if (update.sure == run.count) return;
    float* const first_draft = work[run.row + update.sure];
    to = scratch;
    advance(run.count - update.sure, first_draft, first_draft + keys_at(), first_draft + decays_at());
  }

  const bool delta_rule_;
  const Activation activation_;
  const Linear in_, out_;
  const Convolution convolution_;
  const size_t state_, log_;
};

}  // namespace unspool
