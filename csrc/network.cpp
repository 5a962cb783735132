// The forward pass, from tokens to the head's input.
#include "network.h"

#include <cmath>
#include <utility>

#include "pack/panel.h"

namespace unspool {
namespace {

// For each feed that branches off a tree of drafts, the earlier feed that computes their common first token; else -1.
std::vector<int> find_trunks(const std::vector<Feed>& feeds) {
  std::vector<int> trunks(feeds.size(), -1);
  size_t tokens = 0;
  for (const Feed& feed : feeds) {
    tokens += feed.tokens.size();
    if (feed.tokens.empty() || tokens >= kPassTokens) return trunks;  // Then feeds and runs are not one to one.
  }
  for (size_t index = 0; index < feeds.size(); ++index) {
    const Feed& feed = feeds[index];
    if (feed.rows == 0 || size_t(feed.rows) == feed.tokens.size()) continue;
    for (size_t other = 0; other < index && trunks[index] < 0; ++other) {
      const bool same = feeds[other].tokens[0] == feed.tokens[0] && feed.sequence->twin_of(*feeds[other].sequence);
      if (same) trunks[index] = static_cast<int>(other);
    }
  }
  return trunks;
}

}  // namespace

Network::Network(const Spec& spec, const Weights& weights)
    : vocab(spec.count("vocab", 1 << 24)),
      width(spec.count("width", kMostWidth)),
      context(spec.count("context", kMostPositions)),
      head(spec["head"], weights, vocab, width),
      // A tied embedding is not packed a second time.
      embedding_(weights.has(spec["embedding"]) ? weights.matrix(spec["embedding"], vocab, width) : head.matrix()),
      embedding_scale_(spec.number("embedding_scale")),
      norm_(weights.norm(spec["norm"], width)) {
  if (const Spec* positions = spec.find("positions")) positions_ = weights.matrix(*positions, context, width);
  Builder builder{weights, vocab, width, {}, {}, {}};
  for (const Spec& layer : spec["layers"].items) {
    if (layers_.emplace_back(layer, builder).writes_cache()) last_writer_ = static_cast<int>(layers_.size()) - 1;
  }
  ropes_ = builder.ropes;
  keeps_embeddings_ = builder.reads_embeddings;
  cache_layout_ = builder.cache;
}

void Network::forward(Pass& pass, const std::vector<Feed>& feeds, float* hidden) const {
  std::vector<int> ids;
  const std::vector<int> trunks = find_trunks(feeds);
  for (size_t index = 0; index < feeds.size(); ++index) {
    const Feed& feed = feeds[index];
    Sequence* sequence = feed.sequence;
    const int size = static_cast<int>(feed.tokens.size()), first_wanted = size - feed.rows, given = trunks[index] >= 0;
    if (given) pass.runs[trunks[index]].twins.push_back(sequence);
    for (int done = given; done < size;) {
      const int row = static_cast<int>(ids.size()), count = std::min(size - done, kPassTokens - row);
      const int sure = std::clamp(size - feed.tentative - (done - given), 0, given + count);
      const int wanted = std::clamp(done + count - first_wanted, 0, count);
      float* output = wanted ? hidden + (feed.first_row + done + count - wanted - first_wanted) * width : nullptr;
      pass.runs.push_back({sequence,
                           sequence->length() + given,
                           count,
                           row,
                           wanted,
                           output,
                           sequence->reserve(given + count, sure),
                           {}});
      ids.insert(ids.end(), feed.tokens.begin() + done, feed.tokens.begin() + done + count);
      done += count;
      if (ids.size() == kPassTokens) run_pass(pass, std::exchange(ids, {}));
    }
  }
  if (!ids.empty()) run_pass(pass, ids);
}

void Network::run_pass(Pass& pass, const std::vector<int>& ids) const {
  pass.begin(ids);
  embed(pass);
  for (int index = 0; index < static_cast<int>(layers_.size()); ++index) {
    if (index == last_writer_ + 1) pass.keep_wanted();
    if (pass.rows() == 0) break;
    pass.last_writer = index == last_writer_;
    layers_[index].run(pass, pass.residual, pass.residual);
    pass.end_layer();
  }
  float* normalised = pass.scratch().array<float>(padded(width, 16));
  for (const Run& run : pass.runs) {
    for (int i = 0; i < run.wanted; ++i) {
      pass.normalise(norm_, pass.residual[run.row + run.count - run.wanted + i], width, normalised);
      std::copy_n(normalised, width, run.hidden + size_t(i) * width);
    }
    run.sequence->advance(run.position + run.count - run.sequence->length());
  }
  pass.end_layer();
  pass.runs.clear();
}

void Network::embed(Pass& pass) const {
  pass.residual = pass.carry(width);
  if (keeps_embeddings_) pass.embeddings = pass.carry(width);
  for (const Rope& rope : ropes_) pass.angles.push_back(pass.carry(2 * static_cast<int>(rope.frequencies.size())));
  const Table scratch = pass.thread_table(width);
  pass.each_row(pass.rows(), [&](int row, int thread) {
    const Token& token = pass.tokens[row];
    float* residual = pass.residual[row];
    unpack_row(embedding_, token.id, 0, embedding_.columns, residual);
    if (positions_) unpack_row(*positions_, token.position, 0, positions_->columns, scratch[thread]);
    pass.kernels.scale_add(residual, embedding_scale_, positions_ ? scratch[thread] : nullptr, width, residual);
    std::fill(residual + width, residual + pass.residual.stride, 0.0f);
    if (keeps_embeddings_) std::copy_n(residual, width, pass.embeddings[row]);
    for (size_t index = 0; index < ropes_.size(); ++index) {
      const auto& [frequencies, scale] = ropes_[index];
      float *cosines = pass.angles[index][row], *sines = cosines + frequencies.size();
      for (size_t i = 0; i < frequencies.size(); ++i) {
        // The angle is rounded to float32 first, as it was when the model was trained.
        const double angle = static_cast<float>(token.position) * frequencies[i];
        cosines[i] = static_cast<float>(std::cos(angle)) * scale;
        sines[i] = static_cast<float>(std::sin(angle)) * scale;
      }
    }
  });
  pass.end_layer();
}

}  // namespace unspool
