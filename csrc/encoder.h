// Layers in which every token of an input sees all the others, with the tables and projections around them.
//
// Nothing is kept between calls, so each attention layer writes its keys and values over those of the one before.
#pragma once

#include "ops/op.h"

namespace unspool {

// Inputs that go through the layers together.
struct EncoderBatch {
  float* rows;  // [tokens][width], changed in place.
  std::vector<int> lengths;
  const float* angles = nullptr;  // [tokens][angle_count]: the cosines, then the sines.
  // For a part of one long input: the pages of the whole input, the part's place in it, and its length.
  uint8_t* pages = nullptr;
  int start = 0, whole = 0;
  bool only_keys = false;  // Whether to stop once the part's keys and values are in the pages.
};

// It never changes once it is built, and trusts its arguments; encoder_bindings.cpp checks them.
class Encoder {
 public:
  struct Projection {
    int inputs, outputs;
    std::optional<Norm> norm;
    std::optional<Linear> matrix;
    std::optional<Activation> activation;
  };

  Encoder(const Spec& spec, const Weights& weights);

  // Adds each id's row of a table to `rows`, [count][width].
  void add_rows(Pass& pass, const Linear& table, const int32_t* ids, int count, float* rows) const;
  void project(Pass& pass, const Projection& projection, const float* input, int count, float* output) const;
  // Runs the layers from `first` to before `end`.
  void run(Pass& pass, const EncoderBatch& batch, int first, int end) const;
  size_t page_bytes(int tokens) const { return count_of(tokens, kPage) * page_bytes_; }

  const int width;
  int angle_count = 0;
  std::vector<Linear> tables;
  std::vector<Projection> projections;
  std::vector<Layer> layers;

 private:
  size_t page_bytes_ = 0;
};

}  // namespace unspool
