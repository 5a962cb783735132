// A model's shape, and checked views of its packed tensors.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "kernels/api.h"
#include "memory.h"

namespace unspool {

constexpr int kMostHeads = 1024;

struct Shape {
  int vocab, width, inner, heads, kv_heads, head_size, context;
  bool gated;       // Whether the feed-forward block has a gate.
  bool layer_norm;  // Or RMS norm.
  Activation activation;
  float epsilon;
  std::vector<int> windows;         // For each layer, how many positions a token sees; 0 for all.
  std::vector<float> query_scales;  // For each layer.
  std::vector<float> frequencies;   // Of the rotary pairs; empty where positions are learned.
  float rotary_scale;

  int layers() const { return static_cast<int>(windows.size()); }
  int head_width() const { return padded(head_size, 16); }
  int group() const { return heads / kv_heads; }
};

Activation activation_named(const std::string& name);

struct Tensor {
  size_t offset, bytes;
  std::string format;  // A Format's name, or "vector" for floats padded to a multiple of kGroup.
};

struct Norm {
  const float* gain;
  const float* bias;
};

struct Layer {
  Norm attention_norm, query_norm, key_norm, feed_norm;
  Matrix qkv;  // Every head is padded to head_width rows.
  Matrix out;
  Matrix up;  // Rows are padded to whole groups. If gated, each group of gate rows is followed by its up rows.
  Matrix down;

  std::array<const Matrix*, 4> matrices() const { return {&qkv, &out, &up, &down}; }
};

struct Weights {
  // Throws std::invalid_argument unless every tensor has the size that the shape implies, and lies in the data.
  Weights(Shape shape, const uint8_t* data, size_t size, const std::map<std::string, Tensor>& tensors);

  Shape shape;
  Matrix embedding, positions{}, head;
  std::vector<Layer> layers;
  Norm final_norm;
};

}  // namespace unspool
