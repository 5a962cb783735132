// The forward pass, from tokens to the head's input.
#include "network.h"

#include <cmath>
#include <functional>

#include "pack/panel.h"

namespace unspool {
namespace {

bool start_alike(const Feed& one, const Feed& other) {
  const Steering *ours = one.steering_of(0), *theirs = other.steering_of(0);
  const bool steered_alike = ours && theirs ? *ours == *theirs : ours == theirs;
  return one.tokens[0] == other.tokens[0] && steered_alike && one.sequence->same_prefix_as(*other.sequence);
}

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
    if (feed.rows == 0 || size_t(feed.rows) == feed.tokens.size() || !feed.plain()) continue;
    for (size_t other = 0; other < index && trunks[index] < 0; ++other) {
      if (feeds[other].plain() && start_alike(feed, feeds[other])) trunks[index] = static_cast<int>(other);
    }
  }
  return trunks;
}

std::vector<double> numbers(const Spec* list) {
  std::vector<double> values;
  for (size_t i = 0; list && i < list->items.size(); ++i) values.push_back(list->items[i].value);
  return values;
}

}  // namespace

Network::Network(const Spec& spec, const Weights& weights, const Spec* head_spec, const Weights* head_weights)
    : vocab(spec.count("vocab", 1 << 24)),
      width(spec.count("width", kMostWidth)),
      context(spec.count("context", kMostPositions)),
      head(spec["head"], weights, vocab, width),
      // A tied embedding is not packed a second time.
      embedding_(weights.has(spec["embedding"]) ? weights.matrix(spec["embedding"], vocab, width) : head.matrix()),
      embedding_scale_(spec.number("embedding_scale")),
      given_scale_(spec.find("scales_given_embeddings") && spec.flag("scales_given_embeddings") ? embedding_scale_ : 1),
      norm_(weights.norm(spec["norm"], width)),
      block_starts_(numbers(spec.find("block_starts"))),
      mrope_section_(numbers(spec.find("mrope_section"))) {
  require(mrope_section_.empty() || mrope_section_.size() == 3, "this mrope_section");
  if (const Spec* positions = spec.find("positions")) positions_ = weights.matrix(*positions, context, width);
  Builder builder{weights, vocab, width, weights.cache_format(), {}, {}, {}};
  for (const Spec& layer : spec["layers"].items) {
    if (layers_.emplace_back(layer, builder).writes_cache()) last_writer_ = static_cast<int>(layers_.size()) - 1;
  }
  if (head_spec) prediction_head_.emplace(*head_spec, *head_weights, builder, head);
  ropes_ = builder.ropes;
  keeps_embeddings_ = builder.reads_embeddings;
  cache_layout_ = builder.cache;
}

void Network::forward(Pass& pass, const std::vector<Feed>& feeds, float* hidden) const {
  const std::vector<int> trunks = find_trunks(feeds);
  for (size_t index = 0; index < feeds.size(); ++index) {
    const Feed& feed = feeds[index];
    const int size = static_cast<int>(feed.tokens.size());
    const bool branches_off = trunks[index] >= 0;
    if (branches_off) pass.runs[trunks[index]].branches.push_back(feed.sequence);
    for (int first = branches_off; first < size;) {
      // The tokens of a two-way span need each other's keys in every layer, so a pass never ends inside one.
      const int end = feed.visible_end(std::min(size, first + kPassTokens - pass.rows()) - 1);
      add_run(pass, feed, first, end - first, branches_off, hidden);
      first = end;
      if (pass.rows() >= kPassTokens) run_pass(pass);
    }
  }
  if (pass.rows()) run_pass(pass);
}

// Each token needs the head's result for the one before it, so a pass takes one token of each feed.
void Network::draft(Pass& pass, const std::vector<Feed>& feeds, float* hidden) const {
  for (int index = 0;; ++index) {
    for (const Feed& feed : feeds) {
      const int size = static_cast<int>(feed.tokens.size()), head_row = index - (size - feed.rows);
      if (index >= size) continue;
      feed.sequence->reserve(1, 0);
      Run& run = pass.runs.emplace_back();
      run.sequence = feed.sequence;
      run.row = pass.rows();
      run.position =
          pass.tokens.emplace_back(prediction_head_->next_token(*feed.sequence, feed.tokens[index])).position;
      run.count = run.wanted = 1;
      run.head_rows = head_row >= 0;
      if (run.head_rows) run.hidden = hidden + (feed.first_row + head_row) * prediction_head_->head().width();
    }
    if (pass.rows() == 0) return;
    pass.begin();
    embed(pass);
    prediction_head_->draft(pass);
    for (const Run& run : pass.runs) {
      run.sequence->advance(1);
      ++run.sequence->guessed;
    }
    pass.runs.clear();
    pass.tokens.clear();
  }
}

// Adds `count` of the feed's tokens to the pass. If it branches off, another run computes the token before them.
void Network::add_run(Pass& pass, const Feed& feed, int first, int count, bool branches_off, float* hidden) const {
  const int size = static_cast<int>(feed.tokens.size()), end = first + count, first_head_row = size - feed.rows;
  const int sure = std::clamp(size - feed.tentative - (first - branches_off), 0, branches_off + count);
  Run run{};
  run.sequence = feed.sequence;
  run.position = feed.sequence->length() + branches_off;
  run.count = count;
  run.row = pass.rows();
  run.head_rows = std::clamp(end - first_head_row, 0, count);
  const bool wants_all = !feed.outputs.empty() || (prediction_head_ && prediction_head_->has_own_keys());
  run.wanted = wants_all ? count : run.head_rows;
  if (run.head_rows) run.hidden = hidden + (feed.first_row + end - run.head_rows - first_head_row) * width;
  run.update = feed.sequence->reserve(branches_off + count, sure);
  for (const auto& [layer, rows] : feed.outputs) run.outputs.push_back({layer, rows + size_t(first) * width});

  const int feed_start = run.position - first;
  for (int index = first; index < end; ++index) {
    const int slot = feed_start + index;
    Token token{feed.tokens[index], slot, feed_start + feed.visible_end(index), {slot, slot, slot}, nullptr, nullptr};
    if (!feed.coordinates.empty()) token.coordinates = feed.coordinates[index];
    if (!feed.embeddings.empty() && !feed.embeddings[index].empty()) {
      token.embedding = feed.embeddings[index].data();
      token.additions = static_cast<int>(feed.embeddings[index].size() / width) - 1;
    }
    token.steering = feed.steering_of(index);
    pass.tokens.push_back(token);
  }
  feed.sequence->position_shift = has_mrope() ? pass.tokens.back().coordinates[0] - pass.tokens.back().position : 0;
  pass.runs.push_back(std::move(run));
}

void Network::run_pass(Pass& pass) const {
  pass.begin();
  embed(pass);
  for (int index = 0, block = 0; index < static_cast<int>(layers_.size()); ++index) {
    if (index == last_writer_ + 1) pass.keep_wanted();
    if (pass.rows() == 0) break;
    if (block < last_layer() && block_starts_[block] == index) write_outputs(pass, block++);
    pass.last_writer = index == last_writer_;
    layers_[index].run(pass, pass.residual, pass.residual);
    const bool ends_block = index + 1 == (block < last_layer() ? block_starts_[block] : double(layers_.size()));
    if (ends_block && block > 0) add_to_block(pass, block - 1);
    pass.end_layer();
  }
  write_outputs(pass, last_layer());
  for (const Run& run : pass.runs) {
    write_head_inputs(pass, run.row + run.count - run.head_rows, run.head_rows, run.hidden);
  }
  if (prediction_head_) prediction_head_->follow(pass, norm_);
  for (const Run& run : pass.runs) run.sequence->advance(run.position + run.count - run.sequence->length());
  pass.end_layer();
  pass.runs.clear();
  pass.tokens.clear();
}

void Network::add_to_block(Pass& pass, int block) const {
  for (int row = 0; row < pass.rows(); ++row) {
    const Token& token = pass.tokens[row];
    const auto add = [&](const float* vector) {
      std::transform(vector, vector + width, pass.residual[row], pass.residual[row], std::plus<>());
    };
    if (block < token.additions) add(token.embedding + size_t(block + 1) * width);
    if (token.steering && token.steering->count(block)) add(token.steering->at(block).data());
  }
}

// Gives the residual stream, as it is now, to the runs that asked for this layer.
void Network::write_outputs(Pass& pass, int layer) const {
  for (const Run& run : pass.runs) {
    for (const LayerOutput& output : run.outputs) {
      if (output.layer != layer) continue;
      if (layer == last_layer()) {
        write_head_inputs(pass, run.row, run.count, output.rows);
        continue;
      }
      for (int i = 0; i < run.count; ++i)
        std::copy_n(pass.residual[run.row + i], width, output.rows + size_t(i) * width);
    }
  }
}

void Network::write_head_inputs(Pass& pass, int first_row, int rows, float* output) const {
  float* normalised = pass.scratch().array<float>(padded(width, 16));
  for (int i = 0; i < rows; ++i) {
    pass.normalise(norm_, pass.residual[first_row + i], width, normalised);
    std::copy_n(normalised, width, output + size_t(i) * width);
  }
}

// Qwen's interleaved M-RoPE: pairs follow time, height and width in turn, and only time once a section is used up.
int Network::axis_of(size_t pair) const {
  const int axis = static_cast<int>(pair % 3);
  return has_mrope() && static_cast<double>(pair) < 3 * mrope_section_[axis] ? axis : 0;
}

void Network::embed(Pass& pass) const {
  pass.residual = pass.carry(width);
  if (keeps_embeddings_) pass.embeddings = pass.carry(width);
  for (const Rope& rope : ropes_) pass.angles.push_back(pass.carry(2 * static_cast<int>(rope.frequencies.size())));
  const Table scratch = pass.thread_table(width);
  pass.each_row(pass.rows(), [&](int row, int thread) {
    const Token& token = pass.tokens[row];
    float* residual = pass.residual[row];
    if (token.embedding) {
      std::fill(std::copy_n(token.embedding, width, residual), residual + pass.residual.stride, 0.0f);
    } else {
      unpack_row(embedding_, token.id, 0, embedding_.columns, residual);
    }
    if (positions_) unpack_row(*positions_, token.coordinates[0], 0, positions_->columns, scratch[thread]);
    const float scale = token.embedding ? given_scale_ : embedding_scale_;
    pass.kernels.scale_add(residual, scale, positions_ ? scratch[thread] : nullptr, width, residual);
    std::fill(residual + width, residual + pass.residual.stride, 0.0f);
    if (keeps_embeddings_) std::copy_n(residual, pass.residual.stride, pass.embeddings[row]);
    for (size_t index = 0; index < ropes_.size(); ++index) {
      const auto& [frequencies, amplitude] = ropes_[index];
      float *cosines = pass.angles[index][row], *sines = cosines + frequencies.size();
      for (size_t i = 0; i < frequencies.size(); ++i) {
        // The angle is rounded to float32 first, as it was when the model was trained.
        const double angle = static_cast<float>(token.coordinates[axis_of(i)]) * frequencies[i];
        cosines[i] = static_cast<float>(std::cos(angle)) * amplitude;
        sines[i] = static_cast<float>(std::sin(angle)) * amplitude;
      }
    }
  });
  pass.end_layer();
}

}  // namespace unspool
