// A feed-forward block, alone or as one of many experts.
#pragma once

#include "ops/op.h"

namespace unspool {

struct Mlp {
  // Reads a stack of `count` blocks, whose inputs and outputs have `width` values.
  static std::vector<Mlp> read(const Spec& spec, const Weights& weights, int width, int count);

  // The rows of `up` that make one group of the inputs of `down`.
  int group_rows() const { return gated ? 2 * kGroup : kGroup; }
  // The first half, for some rows and one task of a sweep over `up`. A task makes whole groups of the second half's
  // input, so the wide activations never leave the CPU's cache as floats. `values` has room for kTaskFloats.
  void gate_and_up(const Pass& pass, const Inputs& inputs, int first_row, int rows, const Sweep& sweep, int task,
                   float* values, const Inputs& inner) const;
  static constexpr int kTaskFloats = kBlockTokens * 2 * kGroup;

  // Rows are padded to whole groups. If gated, each group of gate rows is followed by its up rows, unless those have
  // another format and are its `rest`.
  Linear up;
  Linear down;
  bool gated;
  Activation activation;
};

}  // namespace unspool
