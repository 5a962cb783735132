// The dense feed-forward block.
#include "ops/mlp.h"

namespace unspool {

std::vector<Mlp> Mlp::read(const Spec& spec, const Weights& weights, int width, int count) {
  const int inner = spec.count("inner", kMostWidth);
  const bool gated = spec.flag("gated");
  const Activation activation = read_activation(spec["activation"]);
  require(gated || activation.kind != Activation::kClampedSwiglu, "SwiGLU without a gate");
  const auto ups = weights.projections(spec["up"], count, padded(inner, kGroup) * (gated ? 2 : 1), width);
  require(!ups[0].rest || (gated && ups[0].own_panels * kPanel == padded(inner, kGroup)), "these parts of a gate");
  const auto downs = weights.stack(spec["down"], count, width, inner, false);
  std::vector<Mlp> blocks;
  for (int i = 0; i < count; ++i) blocks.push_back({ups[i], downs[i], gated, activation});
  return blocks;
}

void Mlp::gate_and_up(const Pass& pass, const Inputs& inputs, int first_row, int rows, const Sweep& sweep, int task,
                      float* values, const Inputs& inner) const {
  const size_t width = group_rows(), size = rows * width;
  const int panels = group_rows() / kPanel, group = sweep.part(task), pair_offset = sweep.pair_offset(task);
  const Input input = inputs.from(first_row);
  if (up.rest) {
    const int half = panels / 2;
    pass.kernels.multiply({&up, group * half, half, input, rows, values, width, false});
    pass.kernels.multiply({&up, up.own_panels + group * half, half, input, rows, values + kGroup, width, false});
  } else {
    pass.kernels.multiply(
        {&up, group * panels, panels, input, rows, values, width, false, 1, pair_offset * panels, size});
  }
  for (float* row = values; row < values + (pair_offset ? 2 : 1) * size; row += width) {
    pass.kernels.activate(activation, row, gated ? row + kGroup : nullptr, kGroup);
  }
  pass.fill(inner, first_row, rows, group, 1, {values, width});
  if (pair_offset) pass.fill(inner, first_row, rows, group + pair_offset, 1, {values + size, width});
}

namespace {

class DenseMlp : public Op {
 public:
  DenseMlp(const Spec& spec, Builder& builder) : mlp_(Mlp::read(spec, builder.weights, builder.width, 1)[0]) {}

  void run(Pass& pass, const Source& source, const Target& target) const override {
    const Inputs inputs = pass.inputs(mlp_.up, pass.rows()), inner = pass.inputs(mlp_.down, pass.rows());
    const Table values = pass.thread_table(Mlp::kTaskFloats);
    const Sweep sweep = pass.sweep(mlp_.up, mlp_.group_rows(), pass.rows());
    pass.fill(source, {&inputs});
    pass.each_block(pass.rows(), sweep.tasks(), [&](int first, int count, int task, int thread) {
      mlp_.gate_and_up(pass, inputs, first, count, sweep, task, values[thread], inner);
    });
    pass.multiply(inner, target);
  }

 private:
  const Mlp mlp_;
};

}  // namespace

std::unique_ptr<Op> make_mlp(const Spec& spec, Builder& builder) { return std::make_unique<DenseMlp>(spec, builder); }

}  // namespace unspool
