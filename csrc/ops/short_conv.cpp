// LFM2's gated short convolution.
#include "ops/convolution.h"

namespace unspool {
namespace {

class ShortConv : public Op {
 public:
  ShortConv(const Spec& spec, Builder& builder)
      : width_(builder.width),
        channels_(padded(width_, kPanel)),
        in_(builder.weights.projection(spec["into"], 3 * channels_, width_)),
        out_(builder.weights.matrix(spec["out"], width_, width_)),
        convolution_(spec["convolution"], builder, channels_) {}

  void run(Pass& pass, const Source& source, const Target& target) const override {
    const Table projected = pass.project(source, in_);  // The input gate, the output gate and the input.
    pass.each_row(pass.rows(), [&](int row, int) { multiply_by(projected[row], projected[row] + 2 * channels_); });
    const Table values = pass.thread_table(channels_);
    const Inputs inputs = pass.inputs(out_, pass.rows());
    pass.each_row(pass.rows(), [&](int row, int thread) {
      convolution_.apply(pass, projected, row, values[thread]);
      multiply_by(values[thread], projected[row] + channels_);
      pass.fill_row(inputs, row, values[thread], width_);
    });
    pass.each_row(static_cast<int>(pass.runs.size()),
                  [&](int run, int) { convolution_.save(projected, pass.runs[run]); });
    pass.multiply(inputs, target);
  }

 private:
  void multiply_by(float* values, const float* factors) const {
    for (int i = 0; i < channels_; ++i) values[i] *= factors[i];
  }

  const int width_, channels_;
  const Linear in_, out_;
  const Convolution convolution_;
};

}  // namespace

std::unique_ptr<Op> make_short_conv(const Spec& spec, Builder& builder) {
  return std::make_unique<ShortConv>(spec, builder);
}

}  // namespace unspool
