// A decoder-only transformer over paged sequences.
//
// Work is split over tokens and outputs, and over attention's fixed segments, never over any other sum. So a token's
// results depend on its own prefix and on nothing else.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "pages.h"
#include "pool.h"
#include "weights.h"

namespace unspool {

struct Feed {
  Sequence* sequence;
  std::vector<int> tokens;
  int rows;          // How many trailing tokens' hidden states are wanted,
  size_t first_row;  // and where they go.
};

// Rows of hidden states that want only some logits.
struct Subset {
  size_t first_row;
  int rows;
  std::vector<int> ids;  // Ascending.
  float* logits;         // [rows][ids.size()]
};

// Asks for one layer to be run alone, and for the inputs of its matrices, which calibrate quantised weights.
struct Probe {
  int layer;
  const float* before;  // The residual stream, [tokens][shape.width]; null for the embeddings.
  float* after;
  float* inputs[4];  // Of qkv, out, up and down: [tokens][the matrix's columns].
};

// One thread at a time may use it. It trusts its arguments; bindings.cpp checks them.
class Transformer {
 public:
  Transformer(Weights weights, const Kernels& kernels, int threads);
  ~Transformer();

  size_t page_bytes() const { return head_offset(shape_.layers(), 0); }

  // Advances the sequences, and writes the wanted inputs of the head to `hidden`, [rows][shape.width].
  void forward(const std::vector<Feed>& feeds, float* hidden, std::optional<Probe> probe = {});
  // The first `full_rows` of `hidden` get whole rows of `logits`; the subsets name the others.
  void head(const float* hidden, size_t full_rows, float* logits, const std::vector<Subset>& subsets);

  // Writes the head as floats, [shape.vocab][shape.width].
  void head_weights(float* output) const;

 private:
  static constexpr int kPassTokens = 384;    // Bounds the scratch memory.
  static constexpr int kBlockTokens = 96;    // A task's tokens: their inputs stay in cache while the weights pass by.
  static constexpr int kTileTokens = 12;     // Whole tiles for every family's kernels.
  static constexpr int kAttentionRows = 96;  // Likewise for the queries that share a segment of the cache.

  // The tokens of one feed in one pass.
  struct Run {
    uint8_t* const* pages;
    int position, count;
    int row;     // Of its first token, in the pass.
    int wanted;  // Trailing tokens, whose hidden states go to `hidden`.
    float* hidden;
  };
  struct Token {
    int id, position;
    uint8_t* page;
  };
  // Some tokens of one run, for one key-value head.
  struct AttentionTask {
    const Run* run;
    int first, count, head;
    int first_segment, end_segment;
    ptrdiff_t slot;  // Where its result waits in partials_, if the other segments are other tasks'; else -1.
  };

  // Shares out the equal parts of a matrix. Each of the first `pairs` tasks takes a part and its twin, which is `pairs`
  // parts further on, so a thread's tasks read two long streams. Every other part is a task of its own.
  struct Sweep {
    int parts, pairs;

    int tasks() const { return parts - pairs; }
    int part(int task) const { return task < pairs ? task : task + pairs; }
    int twin(int task) const { return task < pairs ? pairs : 0; }
  };

  void revive_pool();
  void reserve(int tokens);
  void run_pass();
  int run_layer(int index, int rows);
  void run_probe(int rows);
  void record(const Matrix& matrix, int first_group, int groups, const float* values, int row) const;
  void embed(int row, int thread);
  int keep_wanted();
  void normalise(const Norm& norm, const float* input, float* output) const;
  void reserve_inputs(size_t tokens);
  Input input(const Matrix& matrix, const Table<uint8_t>& table, size_t row) const;
  void prepare(const Matrix& matrix, int first_group, int groups, int tokens, const float* values, size_t stride,
               const Table<uint8_t>& table, int first_row) const;
  void prepare_row(const Matrix& matrix, const float* values, int row) const;
  void prepare_normalised(const Norm& norm, const Matrix& matrix, int rows);
  Sweep sweep(const Matrix& matrix, int part_rows, size_t tokens) const;
  void multiply(const Matrix& matrix, const Table<uint8_t>& inputs, int rows, const Table<float>& output, bool add);
  void expand(const Layer& layer, int rows);

  // attention.cpp
  size_t head_offset(int layer, int head) const;
  void place_heads(int layer, int row);
  void attend(int layer);
  void plan_attention(int window);
  std::pair<int, int> seeing(const AttentionTask& task, int segment, int window) const;
  void attend_segment(int layer, const AttentionTask& task, int segment, float* partials) const;
  template <class Source>
  void combine(const AttentionTask& task, int window, float* totals, const Source& partials_of);

  // head.cpp
  void prepare_head(const float* hidden, size_t rows);
  void head_subset(const Subset& subset, int first_id, int end_id, int thread) const;

  // Calls body(row, thread) for each row, on one thread if a hand-over would cost more than it saves.
  template <class Body>
  void each_row(int rows, const Body& body) {
    const int size = std::clamp(count_of(rows, pool_->threads()), 4, kPage);
    pool_->run(count_of(rows, size), [&](int task, int thread) {
      for (int row = task * size; row < std::min(rows, (task + 1) * size); ++row) body(row, thread);
    });
  }

  // Calls body(first_row, rows, column, thread) for each block of rows and each of `columns` tasks.
  template <class Body>
  void each_block(int rows, int columns, const Body& body) {
    if (rows == 0) return;
    const int size = padded(count_of(rows, count_of(rows, kBlockTokens)), kTileTokens);
    pool_->run(count_of(rows, size) * columns, [&](int task, int thread) {
      const int first = task / columns * size;
      body(first, std::min(size, rows - first), task % columns, thread);
    });
  }

  const Weights weights_;
  const Shape& shape_;
  const Kernels& kernels_;
  const bool half_cache_;
  const int attention_tokens_;  // In one attention task.
  std::unique_ptr<Pool> pool_;

  std::optional<Probe> probe_;
  int planned_window_ = -1;  // What attention_tasks_ were planned for; -1 once the runs have changed.
  std::vector<Run> runs_;
  std::vector<Token> tokens_;
  std::vector<AttentionTask> attention_tasks_, split_tasks_;
  // A row for each token of the pass.
  Table<float> residual_, angles_, qkv_, attended_;
  Table<uint8_t> inputs_, inner_inputs_;
  size_t block_stride_ = 0;
  Table<float> queries_;  // [key-value head][token][query head of the group]
  Table<float> partials_;
  Table<float> scratch_;  // A row for each thread.
};

}  // namespace unspool
