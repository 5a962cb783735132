// A few layers that guess the next tokens from a model's last hidden state. backends/native/model.py has the equation.
//
// All that it remembers lies in the model's own pages: the recent hidden states, and any keys and values of its own. So
// forks, the prefix cache and the accounts of memory serve it without knowing of it. It drafts on a fork of a sequence.
#pragma once

#include "head.h"
#include "ops/op.h"

namespace unspool {

class PredictionHead {
 public:
  // `model` has built the model's layers. The head adds its own needs to it.
  PredictionHead(const Spec& spec, const Weights& weights, Builder& model, const Head& model_head);

  const Head& head() const { return head_; }
  // If so, it needs the hidden state of every token. Otherwise it reads the model's keys, and needs only the last.
  bool has_own_keys() const { return has_own_keys_; }
  // The token that it takes in next on this sequence.
  Token next_token(const Sequence& sequence, int id) const;

  // Stores what later drafts need of a pass that has been through the model's layers, and whose last norm is `norm`.
  void follow(Pass& pass, const Norm& norm) const;
  // Runs one embedded token for each run, and writes the wanted inputs of `head()`.
  void draft(Pass& pass) const;

 private:
  float* hidden_state(const Sequence& sequence, int slot) const;
  int slot_of(const Token& token) const;
  void join_inputs(Pass& pass) const;

  const int model_width_, width_;
  const int hidden_floats_;  // The model's width, padded with zeros as its norms need.
  const std::optional<Norm> embedding_norm_, hidden_norm_;
  const Linear into_;
  const Norm norm_;
  const Head head_;
  std::optional<Linear> out_;
  std::vector<Layer> layers_;
  bool has_own_keys_ = false;
  CacheLayout::Place hidden_states_;
};

}  // namespace unspool
