// Builds an operation by its name, and runs it as a layer.
#include "ops/op.h"

namespace unspool {
namespace {

std::unique_ptr<Op> make_op(const Spec& spec, Builder& builder) {
  static const std::map<std::string, std::unique_ptr<Op> (*)(const Spec&, Builder&)> kMakers = {
      {"Attention", make_attention},
      {"Experts", make_experts},
      {"GatedDelta", make_gated_delta},
      {"Mamba2", make_mamba2},
      {"Mlp", make_mlp},
      {"Parallel", make_parallel},
      {"PerLayerInput", make_per_layer_input},
      {"ShortConv", make_short_conv},
  };
  const std::string& kind = spec["class"].text;
  require(kMakers.count(kind), "the operation " + kind);
  return kMakers.at(kind)(spec, builder);
}

}  // namespace

Activation read_activation(const Spec& spec) {
  static const std::map<std::string, Activation::Kind> kKinds = {
      {"silu", Activation::kSilu}, {"gelu_tanh", Activation::kGeluTanh}, {"gelu", Activation::kGelu},
      {"relu", Activation::kRelu}, {"relu2", Activation::kSquaredRelu},
  };
  if (spec.find("limit")) return {Activation::kClampedSwiglu, spec.number("alpha"), spec.number("limit")};
  require(kKinds.count(spec.text), "the activation " + spec.text);
  return {kKinds.at(spec.text)};
}

Layer::Layer(const Spec& spec, Builder& builder)
    : width_(builder.width),
      norm_(builder.weights.optional_norm(spec.find("norm"), width_)),
      output_norm_(builder.weights.optional_norm(spec.find("output_norm"), width_)),
      sum_norm_(builder.weights.optional_norm(spec.find("sum_norm"), width_)),
      scale_(spec.number("scale")),
      sum_scale_(builder.weights.optional_vector(spec.find("sum_scale"), 1)) {
  const size_t cache_before = builder.cache.total_bytes();
  op_ = make_op(spec["op"], builder);
  writes_cache_ = builder.cache.total_bytes() > cache_before;
}

void Layer::run(Pass& pass, const Table& input, const Table& sum) const {
  const Source source{input, width_, norm_ ? &*norm_ : nullptr};
  if (output_norm_) {
    const Table result = pass.token_table(width_);
    op_->run(pass, source, {result});
    pass.each_row(pass.rows(), [&](int row, int) {
      pass.normalise(*output_norm_, result[row], width_, result[row]);
      pass.kernels.scale_add(result[row], scale_, sum[row], width_, sum[row]);
    });
  } else {
    op_->run(pass, source, {sum, true, scale_});
  }
  if (sum_norm_)
    pass.each_row(pass.rows(), [&](int row, int) { pass.normalise(*sum_norm_, sum[row], width_, sum[row]); });
  if (sum_scale_ && *sum_scale_ != 1) {
    pass.each_row(pass.rows(),
                  [&](int row, int) { pass.kernels.scale_add(sum[row], *sum_scale_, nullptr, width_, sum[row]); });
  }
}

}  // namespace unspool
