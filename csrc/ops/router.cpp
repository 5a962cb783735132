// Scores are worked out in doubles, where the last bit of the C library's exponential is rounded away.
#include "ops/router.h"

#include <cmath>

namespace unspool {
namespace {

constexpr int kMostExperts = 4096;

// Takes the largest value out, ties to the first. NaN marks those that are gone.
int take_best(float* values, int size) {
  int best = 0;
  for (int i = 1; i < size; ++i) {
    if (values[i] > values[best] || std::isnan(values[best])) best = i;
  }
  values[best] = NAN;
  return best;
}

}  // namespace

Router::Router(const Spec& spec, const Weights& weights, int width)
    : experts(spec.count("experts", kMostExperts)),
      chosen(spec.count("chosen", experts)),
      groups(spec.count("groups", experts)),
      gates_shared(spec.flag("gates_shared")),
      matrix(weights.matrix(spec["matrix"], gates_shared ? padded(experts, kPanel) + kPanel : padded(experts, kPanel),
                            width)),
      norm(weights.optional_norm(spec.find("norm"), width)),
      logit_scale(spec.number("logit_scale")),
      chosen_groups_(spec.count("chosen_groups", groups)),
      sigmoid_(spec.flag("sigmoid")),
      normalised_(spec.flag("normalised")),
      scale_(spec.number("scale")),
      epsilon_(spec.number("epsilon")),
      choice_bias_(weights.optional_vector(spec.find("choice_bias"), experts)),
      expert_scales_(weights.optional_vector(spec.find("expert_scales"), experts)) {
  require(experts % groups == 0 && chosen <= experts / groups * chosen_groups_, "these groups of experts");
}

// A group is as good as the sum of its two best experts.
void Router::keep_best_groups(float* ranks) const {
  const int size = experts / groups;
  float* group_ranks = ranks + experts;
  for (int group = 0; group < groups; ++group) {
    float best = -INFINITY, second = -INFINITY;
    for (const float* rank = ranks + group * size; rank < ranks + (group + 1) * size; ++rank) {
      second = std::max(second, std::min(best, *rank));
      best = std::max(best, *rank);
    }
    group_ranks[group] = best + second;
  }
  for (int i = 0; i < chosen_groups_; ++i) take_best(group_ranks, groups);
  for (int group = 0; group < groups; ++group) {
    if (!std::isnan(group_ranks[group])) std::fill_n(ranks + group * size, size, -INFINITY);
  }
}

void Router::choose(const float* logits, float* ranks, Choice* choices) const {
  const double peak = *std::max_element(logits, logits + experts);
  const auto score = [&](int expert) {
    const double logit = logits[expert];
    return sigmoid_ ? 1 / (1 + std::exp(-logit)) : std::exp(logit - peak);
  };
  bool finite = true;
  for (int expert = 0; expert < experts; ++expert) {
    ranks[expert] = sigmoid_ ? static_cast<float>(score(expert)) : logits[expert];
    if (choice_bias_) ranks[expert] += choice_bias_[expert];
    finite = finite && std::isfinite(logits[expert]) && std::isfinite(ranks[expert]);
  }
  if (!finite) {  // It must reach the logits, and not merely leave an expert out.
    for (int i = 0; i < chosen; ++i) choices[i] = {i, NAN};
    return;
  }
  if (chosen_groups_ < groups) keep_best_groups(ranks);
  for (int i = 0; i < chosen; ++i) choices[i].expert = take_best(ranks, experts);

  double total = epsilon_;
  if (normalised_) {
    for (int i = 0; i < chosen; ++i) total += score(choices[i].expert);
  } else if (sigmoid_) {
    total = 1;
  } else {
    for (int expert = 0; expert < experts; ++expert) total += score(expert);
  }
  for (Choice* choice = choices; choice < choices + chosen; ++choice) {
    choice->weight = static_cast<float>(score(choice->expert) / total) * scale_;
    if (expert_scales_) choice->weight *= expert_scales_[choice->expert];
  }
}

}  // namespace unspool
