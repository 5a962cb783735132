// Gated DeltaNet (Yang et al., 2025), the linear attention of Qwen3.5.
#include "ops/recurrence.h"

namespace unspool {
namespace {

class GatedDelta : public Recurrence {
 public:
  GatedDelta(const Spec& spec, Builder& builder)
      : Recurrence(spec, builder, 2, true),
        norm_(builder.weights.norm(spec["norm"], value_size_)),
        query_gain_(key_width_, 1.0f / static_cast<float>(key_size_)),
        key_gain_(key_width_, 1 / std::sqrt(static_cast<float>(key_size_))) {}

 private:
  void prepare(const Pass& pass, const float* numbers, float* work) const override {
    // Keys get length 1, and queries 1 / sqrt(key_size): RMS norms with constant gains.
    const float epsilon = 1e-6f / static_cast<float>(key_size_);
    for (float* query = work; query < work + keys_at(); query += key_width_) {
      float* key = query + keys_at();
      pass.normalise({query_gain_.data(), nullptr, epsilon, false}, query, key_size_, query);
      pass.normalise({key_gain_.data(), nullptr, epsilon, false}, key, key_size_, key);
    }
    const float* rate_logits = numbers + padded(heads_, kPanel);
    for (int head = 0; head < heads_; ++head) {
      work[decays_at() + head] = decay(head, softplus(numbers[head] + step_bias_[head]));
      work[rates_at() + head] = static_cast<float>(1 / (1 + std::exp(-double{rate_logits[head]})));
    }
  }

  void finish(const Pass& pass, float* work, float* gates, float* result) const override {
    for (int head = 0; head < heads_; ++head) {
      float *output = work + gates_at() + head * value_width_, *gate = gates + head * value_width_;
      pass.normalise(norm_, output, value_size_, output);
      pass.kernels.activate({Activation::kSilu}, gate, output, value_width_);
      std::copy_n(gate, value_size_, result + head * value_size_);
    }
  }

  const Norm norm_;
  const std::vector<float> query_gain_, key_gain_;
};

}  // namespace

std::unique_ptr<Op> make_gated_delta(const Spec& spec, Builder& builder) {
  return std::make_unique<GatedDelta>(spec, builder);
}

}  // namespace unspool
