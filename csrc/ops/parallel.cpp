// The sum of several layers that read the same input.
#include "ops/op.h"

namespace unspool {
namespace {

class Parallel : public Op {
 public:
  Parallel(const Spec& spec, Builder& builder) {
    for (const Spec& layer : spec["layers"].items) {
      require(!layers_.emplace_back(layer, builder).writes_cache(), "a parallel layer that keeps a cache");
    }
  }

  void run(Pass& pass, const Source& source, const Target& target) const override {
    const Table input = source.norm ? pass.token_table(source.width) : source.rows;
    const Table sum = pass.token_table(source.width);
    pass.each_row(pass.rows(), [&](int row, int) {
      if (source.norm) pass.normalise(*source.norm, source.rows[row], source.width, input[row]);
      std::fill_n(sum[row], sum.stride, 0.0f);
    });
    for (const Layer& layer : layers_) layer.run(pass, input, sum);
    pass.each_row(pass.rows(), [&](int row, int) {
      float* output = target.rows[row];
      pass.kernels.scale_add(sum[row], target.scale, target.accumulate ? output : nullptr, source.width, output);
    });
  }

 private:
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<Op> make_parallel(const Spec& spec, Builder& builder) {
  return std::make_unique<Parallel>(spec, builder);
}

}  // namespace unspool
