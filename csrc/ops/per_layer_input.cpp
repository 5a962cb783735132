// Gemma 4's per-layer embeddings: a small vector for each token and layer, which the residual stream gates.
#include <cmath>

#include "ops/op.h"
#include "pack/panel.h"

namespace unspool {
namespace {

class PerLayerInput : public Op {
 public:
  PerLayerInput(const Spec& spec, Builder& builder)
      : size_(spec.count("size", kMostWidth)),
        layers_(spec.count("layers", kMostWidth / size_)),
        column_(spec.count("layer", layers_ - 1, 0) * size_),
        table_(builder.weights.matrix(spec["table"], builder.vocab, layers_ * size_)),
        projection_(builder.weights.matrix(spec["projection"], size_, builder.width)),
        gate_(builder.weights.matrix(spec["gate"], size_, builder.width)),
        out_(builder.weights.matrix(spec["out"], builder.width, size_)),
        norm_(builder.weights.norm(spec["norm"], size_)),
        activation_(read_activation(spec["activation"])) {
    require(activation_.kind != Activation::kClampedSwiglu, "SwiGLU for per-layer inputs");
    builder.reads_embeddings = true;
  }

  void run(Pass& pass, const Source& source, const Target& target) const override {
    const Table gates = pass.project(source, gate_);
    const Table projected = pass.project({pass.embeddings, source.width, nullptr}, projection_);
    const Table looked_up = pass.thread_table(size_ + 2 * kGroup);
    const Inputs inputs = pass.inputs(out_, pass.rows());
    const int begin = column_ / kGroup * kGroup, end = padded(column_ + size_, kGroup);
    const float projection_scale = 1 / std::sqrt(static_cast<float>(source.width));
    const float table_scale = std::sqrt(static_cast<float>(size_));
    pass.each_row(pass.rows(), [&](int row, int thread) {
      float* values = projected[row];
      pass.kernels.scale_add(values, projection_scale, nullptr, size_, values);
      pass.normalise(norm_, values, size_, values);
      unpack_row(table_, pass.tokens[row].id, begin, end, looked_up[thread]);
      const float* own = looked_up[thread] + column_ - begin;
      for (int i = 0; i < size_; ++i) values[i] = (values[i] + own[i] * table_scale) * std::sqrt(0.5f);
      pass.kernels.activate(activation_, gates[row], values, size_);
      pass.fill_row(inputs, row, gates[row], size_);
    });
    pass.multiply(inputs, target);
  }

 private:
  const int size_, layers_;
  const int column_;  // Where this layer's part of the table's rows begins.
  const Linear table_, projection_, gate_, out_;
  const Norm norm_;
  const Activation activation_;
};

}  // namespace

std::unique_ptr<Op> make_per_layer_input(const Spec& spec, Builder& builder) {
  return std::make_unique<PerLayerInput>(spec, builder);
}

}  // namespace unspool
