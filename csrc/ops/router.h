// Chooses each token's experts.
#pragma once

#include "ops/op.h"

namespace unspool {

struct Choice {
  int expert;
  float weight;
};

class Router {
 public:
  Router(const Spec& spec, const Weights& weights, int width);

  // The chosen experts of one token, from its logits. `ranks` has room for `experts` floats and for `groups` more.
  void choose(const float* logits, float* ranks, Choice* choices) const;

  const int experts, chosen;
  const int groups;
  const bool gates_shared;  // Whether the matrix has one more row, for the shared expert.
  const Linear matrix;
  const std::optional<Norm> norm;  // Instead of the layer's.
  const float logit_scale;

 private:
  void keep_best_groups(float* ranks) const;

  const int chosen_groups_;
  const bool sigmoid_, normalised_;
  const float scale_, epsilon_;
  const float* const choice_bias_;
  const float* const expert_scales_;
};

}  // namespace unspool
