// What every operation has in common. backends/native/model.py says what each one computes.
#pragma once

#include <memory>

#include "pass.h"

namespace unspool {

struct Rope {
  std::vector<float> frequencies;
  float scale;
};

// The keys and values of one attention layer, which later layers may read too.
struct KeysAndValues {
  CacheLayout::Place place;
  int heads, head_size, window;
  CacheFormat format;
};

// The weights that operations are built from, and what they ask of the whole model.
struct Builder {
  const Weights& weights;
  int vocab, width;
  CacheFormat cache_format;
  CacheLayout cache;
  std::vector<Rope> ropes;
  std::map<std::string, KeysAndValues> keys_and_values;  // By the name of the matrix that makes them.
  bool reads_embeddings = false;
  int first_slot = 0;  // The first slot of the cache that a layer with keys of its own attends to.
};

// It never changes once it is built.
class Op {
 public:
  virtual ~Op() = default;
  virtual void run(Pass& pass, const Source& source, const Target& target) const = 0;
};

std::unique_ptr<Op> make_attention(const Spec& spec, Builder& builder);
std::unique_ptr<Op> make_experts(const Spec& spec, Builder& builder);
std::unique_ptr<Op> make_gated_delta(const Spec& spec, Builder& builder);
std::unique_ptr<Op> make_mamba2(const Spec& spec, Builder& builder);
std::unique_ptr<Op> make_mlp(const Spec& spec, Builder& builder);
std::unique_ptr<Op> make_parallel(const Spec& spec, Builder& builder);
std::unique_ptr<Op> make_per_layer_input(const Spec& spec, Builder& builder);
std::unique_ptr<Op> make_short_conv(const Spec& spec, Builder& builder);

Activation read_activation(const Spec& spec);

// An operation between its norms.
class Layer {
 public:
  Layer(const Spec& spec, Builder& builder);

  bool writes_cache() const { return writes_cache_; }
  // Adds its result for `input` to `sum`.
  void run(Pass& pass, const Table& input, const Table& sum) const;

 private:
  int width_;
  std::optional<Norm> norm_, output_norm_, sum_norm_;
  float scale_;
  const float* sum_scale_;
  std::unique_ptr<Op> op_;
  bool writes_cache_;
};

}  // namespace unspool
