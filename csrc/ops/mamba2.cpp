// Mamba-2 (Dao and Gu, 2024). Its C, B and x are the recurrence's queries, keys and values, and its step is the rate.
#include "ops/recurrence.h"

namespace unspool {
namespace {

class Mamba2 : public Recurrence {
 public:
  Mamba2(const Spec& spec, Builder& builder)
      : Recurrence(spec, builder, 1, false),
        group_size_(heads_ / key_heads_ * value_size_),
        norm_(builder.weights.norm(spec["norm"], key_heads_ * padded(group_size_, 16))),
        skip_(builder.weights.vector(spec["skip"], heads_)),
        least_step_(spec["least_step"].value),
        most_step_(spec["most_step"].value) {
    require(norm_.gain && !norm_.bias, "this norm in Mamba-2");
  }

 private:
  void prepare(const Pass&, const float* numbers, float* work) const override {
    for (int head = 0; head < heads_; ++head) {
      const double step = std::min(std::max(softplus(numbers[head] + step_bias_[head]), least_step_), most_step_);
      work[decays_at() + head] = decay(head, step);
      work[rates_at() + head] = static_cast<float>(step);
    }
  }

  // The heads that share a key are normalised together, after the gate.
  void finish(const Pass& pass, float* work, float* gates, float* result) const override {
    const int group_heads = heads_ / key_heads_, group_width = padded(group_size_, 16);
    for (int group = 0; group < key_heads_; ++group) {
      float* gathered = work + gates_at() + group * group_heads * value_width_;
      for (int i = 0; i < group_heads; ++i) {
        const int head = group * group_heads + i;
        float *output = work + gates_at() + head * value_width_, *gate = gates + head * value_width_;
        pass.kernels.scale_add(work + values_at() + head * value_width_, skip_[head], output, value_width_, output);
        pass.kernels.activate({Activation::kSilu}, gate, output, value_width_);
        std::copy_n(gate, value_size_, gathered + i * value_size_);
      }
      std::fill(gathered + group_size_, gathered + group_width, 0.0f);
      pass.normalise({norm_.gain + group * group_width, nullptr, norm_.epsilon, false}, gathered, group_size_,
                     gathered);
      std::copy_n(gathered, group_size_, result + group * group_size_);
    }
  }

  const int group_size_;
  const Norm norm_;  // Each group's gains are padded to a multiple of 16.
  const float* const skip_;
  const double least_step_, most_step_;
};

}  // namespace

std::unique_ptr<Op> make_mamba2(const Spec& spec, Builder& builder) { return std::make_unique<Mamba2>(spec, builder); }

}  // namespace unspool
