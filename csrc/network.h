// A decoder-only model: an embedding, a list of layers and a head.
#pragma once

#include "prediction_head.h"

namespace unspool {

// backends/protocol.py says what the fields mean.
struct Feed {
  Sequence* sequence;
  std::vector<int> tokens;
  int tentative;     // How many trailing tokens are drafts.
  int rows;          // How many trailing tokens' inputs of the head are wanted,
  size_t first_row;  // and where they go.
  // Each of these three is empty, or has an item for each token.
  std::vector<std::vector<float>> embeddings = {};  // An empty item leaves the token its own.
  std::vector<std::array<int, 3>> coordinates = {};
  std::vector<int> visible_ends = {};  // The index past the last token that it attends to.
  std::vector<LayerOutput> outputs = {};
  Steering steering = {};
  int steered = 0;  // How many trailing tokens it applies to.

  bool plain() const { return embeddings.empty() && coordinates.empty() && visible_ends.empty() && outputs.empty(); }
  const Steering* steering_of(int index) const {
    return index + size_t(steered) >= tokens.size() ? &steering : nullptr;
  }
  int visible_end(int index) const { return visible_ends.empty() ? index + 1 : visible_ends[index]; }
};

// It never changes once it is built, and trusts its arguments; bindings.cpp checks them.
class Network {
 public:
  // The last two describe its prediction head, if it has one.
  Network(const Spec& spec, const Weights& weights, const Spec* head_spec = nullptr,
          const Weights* head_weights = nullptr);
  Network(const Network&) = delete;

  // Advances the sequences, and writes the wanted inputs of the head to `hidden`, [rows][width].
  void forward(Pass& pass, const std::vector<Feed>& feeds, float* hidden) const;
  // Likewise through the prediction head, for which every token is a draft. `hidden` has that head's width.
  void draft(Pass& pass, const std::vector<Feed>& feeds, float* hidden) const;
  const PredictionHead* prediction_head() const { return prediction_head_ ? &*prediction_head_ : nullptr; }
  const CacheLayout& cache_layout() const { return cache_layout_; }
  // The number of the last hidden state, which is the head's input.
  int last_layer() const { return static_cast<int>(block_starts_.size()); }
  bool has_mrope() const { return !mrope_section_.empty(); }

  const int vocab, width, context;
  const Head head;

 private:
  void add_run(Pass& pass, const Feed& feed, int first, int count, bool branches_off, float* hidden) const;
  void run_pass(Pass& pass) const;
  void embed(Pass& pass) const;
  int axis_of(size_t pair) const;
  void add_to_block(Pass& pass, int block) const;
  void write_outputs(Pass& pass, int layer) const;
  void write_head_inputs(Pass& pass, int first_row, int rows, float* output) const;

  const Linear embedding_;
  const float embedding_scale_;
  const float given_scale_;  // Of the embeddings that a feed brings.
  const Norm norm_;
  std::optional<Linear> positions_;
  std::vector<Layer> layers_;
  std::optional<PredictionHead> prediction_head_;
  std::vector<double> block_starts_;  // The index of each block's first layer.
  std::vector<double> mrope_section_;
  int last_writer_ = -1;  // The last layer that writes to the cache.
  std::vector<Rope> ropes_;
  bool keeps_embeddings_;
  CacheLayout cache_layout_;
};

}  // namespace unspool
