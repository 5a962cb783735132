// What a prediction head keeps of the model's tokens, and its drafts.
#include "prediction_head.h"

namespace unspool {
namespace {

// Hidden states are kept only as far back as a sequence can be forked anyway.
int shortest_window(const CacheLayout& layout) {
  if (layout.state_floats) return 2;  // A token's own, and that of the token before it.
  int shortest = 0;
  for (const CacheLayout::Group& group : layout.groups) {
    if (group.window && (!shortest || group.window < shortest)) shortest = group.window;
  }
  return shortest;
}

}  // namespace

PredictionHead::PredictionHead(const Spec& spec, const Weights& weights, Builder& model, const Head& model_head)
    : model_width_(model.width),
      width_(spec.count("width", kMostWidth)),
      hidden_floats_(padded(model_width_, 16)),
      embedding_norm_(weights.optional_norm(spec.find("embedding_norm"), model_width_)),
      hidden_norm_(weights.optional_norm(spec.find("hidden_norm"), model_width_)),
      into_(weights.matrix(spec["into"], width_, 2 * model_width_)),
      norm_(weights.norm(spec["norm"], width_)),
      head_(spec.find("out") ? Head(spec["head"], weights, model.vocab, width_) : model_head) {
  if (const Spec* out = spec.find("out")) out_ = weights.matrix(*out, model_width_, width_);
  require(out_ || width_ == model_width_, "a prediction head of another width");

  Builder own{weights, model.vocab, width_, model.cache_format, model.cache, model.ropes, model.keys_and_values};
  own.first_slot = 1;  // The first token has no hidden state before it.
  for (const Spec& layer : spec["layers"].items) {
    const bool writes = layers_.emplace_back(layer, own).writes_cache();
    require(!writes || layers_.size() == 1, "a prediction head with keys of its own after its first layer");
    has_own_keys_ |= writes;
  }
  require(own.cache.state_floats == model.cache.state_floats && !own.reads_embeddings, "such a prediction head");
  const int window = shortest_window(own.cache);
  require(window != 1, "a prediction head beside a window of one position");
  hidden_states_ = own.cache.add_keys_and_values(window, size_t{kPage} * hidden_floats_ * sizeof(float));
  model.cache = own.cache;
  model.ropes = own.ropes;
  model.reads_embeddings |= has_own_keys();
}

float* PredictionHead::hidden_state(const Sequence& sequence, int slot) const {
  uint8_t* page = sequence.pages(hidden_states_.group)[slot / kPage];
  return reinterpret_cast<float*>(page + hidden_states_.offset) + size_t(slot % kPage) * hidden_floats_;
}

// A head without keys of its own stays at the first position that the model has not computed, and sees all before it.
Token PredictionHead::next_token(const Sequence& sequence, int id) const {
  const int position = sequence.length() - (has_own_keys() ? 0 : sequence.guessed);
  const int rotary = std::clamp(position + sequence.position_shift, 0, position);
  return {id, position, position + has_own_keys(), {rotary, rotary, rotary}, nullptr, nullptr};
}

int PredictionHead::slot_of(const Token& token) const {
  return token.position + (has_own_keys() ? 0 : token.run->sequence->guessed);
}

void PredictionHead::follow(Pass& pass, const Norm& norm) const {
  // The pass has dropped the tokens whose logits nobody wants. Their slots must not keep what another request left.
  for (const Run& run : pass.runs) {
    for (int slot = run.sequence->length(); slot < run.position; ++slot) {
      std::fill_n(hidden_state(*run.sequence, slot), hidden_floats_, 0.0f);
    }
  }
  pass.each_row(pass.rows(), [&](int row, int) {
    const Token& token = pass.tokens[row];
    float* hidden = hidden_state(*token.run->sequence, token.position);
    pass.normalise(norm, pass.residual[row], model_width_, hidden);
    for (const Sequence* branch : token.run->branches) {
      if (branch->length() == token.position)
        std::copy_n(hidden, hidden_floats_, hidden_state(*branch, token.position));
    }
  });
  if (!has_own_keys()) return;

  // Only its keys and values are wanted, so the pass ends as soon as they are stored.
  for (Run& run : pass.runs) run.wanted = 0;
  join_inputs(pass);
  pass.last_writer = true;
  layers_[0].run(pass, pass.residual, pass.residual);
}

void PredictionHead::draft(Pass& pass) const {
  pass.embeddings = pass.residual;
  pass.last_writer = false;
  join_inputs(pass);
  for (const Layer& layer : layers_) {
    layer.run(pass, pass.residual, pass.residual);
    pass.end_layer();
  }
  pass.each_row(pass.rows(),
                [&](int row, int) { pass.normalise(norm_, pass.residual[row], width_, pass.residual[row]); });
  // Its own result stands in for the model's hidden state when it drafts the token after.
  const Table next = out_ ? pass.project({pass.residual, width_, nullptr}, *out_) : pass.residual;
  for (const Run& run : pass.runs) {
    std::copy_n(next[run.row], hidden_floats_, hidden_state(*run.sequence, slot_of(pass.tokens[run.row])));
    if (run.head_rows) std::copy_n(pass.residual[run.row], width_, run.hidden);
  }
  pass.end_layer();
}

// Starts its residual stream from each token's embedding and the hidden state of the token before.
void PredictionHead::join_inputs(Pass& pass) const {
  const Inputs inputs = pass.inputs(into_, pass.rows());
  const Table joined = pass.thread_table(2 * model_width_), scratch = pass.thread_table(model_width_);
  pass.each_row(pass.rows(), [&](int row, int thread) {
    const auto place = [&](const float* values, const std::optional<Norm>& norm, float* output) {
      if (norm) pass.normalise(*norm, values, model_width_, scratch[thread]);
      std::copy_n(norm ? scratch[thread] : values, model_width_, output);
    };
    const Token& token = pass.tokens[row];
    // The first token has none before it. It takes its own, and the head's attention leaves that slot out.
    const float* hidden = hidden_state(*token.run->sequence, std::max(0, slot_of(token) - 1));
    place(pass.embeddings[row], embedding_norm_, joined[thread]);
    place(hidden, hidden_norm_, joined[thread] + model_width_);
    pass.fill_row(inputs, row, joined[thread], 2 * model_width_);
  });
  pass.residual = pass.carry(width_);
  pass.multiply(inputs, {pass.residual});
  pass.end_layer();
}

}  // namespace unspool
