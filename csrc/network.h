// A decoder-only model: an embedding, a list of layers and a head.
#pragma once

#include "head.h"
#include "ops/op.h"

namespace unspool {

struct Feed {
  Sequence* sequence;
  std::vector<int> tokens;
  int tentative;     // How many trailing tokens are drafts.
  int rows;          // How many trailing tokens' hidden states are wanted,
  size_t first_row;  // and where they go.
};

// It never changes once it is built, and trusts its arguments; bindings.cpp checks them.
class Network {
 public:
  Network(const Spec& spec, const Weights& weights);
  Network(const Network&) = delete;

  // Advances the sequences, and writes the wanted inputs of the head to `hidden`, [rows][width].
  void forward(Pass& pass, const std::vector<Feed>& feeds, float* hidden) const;
  const CacheLayout& cache_layout() const { return cache_layout_; }

  const int vocab, width, context;
  const Head head;

 private:
  void run_pass(Pass& pass, const std::vector<int>& ids) const;
  void embed(Pass& pass) const;

  const Linear embedding_;
  const float embedding_scale_;
  const Norm norm_;
  std::optional<Linear> positions_;
  std::vector<Layer> layers_;
  int last_writer_ = -1;  // The last layer that writes to the cache.
  std::vector<Rope> ropes_;
  bool keeps_embeddings_;
  CacheLayout cache_layout_;
};

}  // namespace unspool
