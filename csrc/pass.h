// Some tokens on their way through the layers, and what every operation needs to work on them.
//
// Work is split over tokens and outputs, and over attention's fixed segments, never over any other sum. So a token's
// results depend on its own prefix and on nothing else.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>

#include "cache/sequence.h"
#include "moments.h"
#include "pool.h"
#include "weights.h"

namespace unspool {

constexpr int kBlockTokens = 96;  // A task's tokens: their inputs stay in cache while the weights pass by.

// Where one layer's hidden states go, as [tokens][width].
struct LayerOutput {
  int layer;  // As transformers counts: 0 is the first block's input, and the last is taken after the final norm.
  float* rows;
};

// The tokens of one sequence in one pass.
struct Run {
  Sequence* sequence;
  int position, count;
  int row;        // Of its first token, in the pass.
  int wanted;     // Trailing tokens that must go through every layer. With `outputs`, that is all of them.
  int head_rows;  // Trailing tokens whose inputs of the head go to `hidden`.
  float* hidden;
  StateUpdate update;
  std::vector<LayerOutput> outputs;
  std::vector<const Sequence*> branches;  // They take the keys and values of its first token too.
  uint8_t* const* own_pages;              // An encoder's run has these, and no sequence.

  uint8_t* const* pages(int group) const { return sequence ? sequence->pages(group) : own_pages; }
};

// By block, a vector to add to its output.
using Steering = std::map<int, std::vector<float>>;

struct Token {
  int id;
  int position;     // Its slot in the cache.
  int visible_end;  // It attends to the slots before this. Only in a two-way span are some after its own.
  std::array<int, 3> coordinates;  // What the position embedding reads: time, height and width under M-RoPE.
  const float* embedding;          // If it is not null, it replaces the id's row of the embedding table.
  const Run* run;
  const Steering* steering = nullptr;
  int additions = 0;  // So many more vectors follow `embedding`. They are added to the first blocks' outputs.
};

// What an operation reads: a row for each token, which goes through `norm` first unless that is null.
struct Source {
  Table rows;
  int width;
  const Norm* norm;
};

// Where it puts its result, times `scale`. It writes whole panels, with zeros past the result's width.
struct Target {
  Table rows;
  bool accumulate = false;
  float scale = 1;
};

// Some tokens' input to a matrix, in the form that its kernel reads.
struct Inputs {
  const Linear* matrix;
  int rows;
  Input input;
  Table samples;  // A copy as floats, during calibration.

  Input from(size_t row) const;
};

// Shares out the equal parts of a matrix. Each of the first `pairs` tasks takes a part and another that is `pairs`
// parts further on, so a thread's tasks read two long streams. Every other part is a task of its own.
struct Sweep {
  int parts, pairs;

  int tasks() const { return parts - pairs; }
  int part(int task) const { return task < pairs ? task : task + pairs; }
  int pair_offset(int task) const { return task < pairs ? pairs : 0; }
};

// Scratch memory that outlasts a call, so that the next need not allocate.
struct Workspace {
  Arena for_pass, for_layer;
};

class Pass {
 public:
  Pass(const Kernels& kernels, Pool& pool, Workspace& workspace, Observations* observations = nullptr)
      : kernels(kernels), pool(pool), workspace_(workspace), observations_(observations) {}

  const Kernels& kernels;
  Pool& pool;
  std::vector<Run> runs;
  std::vector<Token> tokens;
  // A row for each token, in tables that `carry` gave.
  Table residual, embeddings;
  std::vector<Table> angles;  // For each rotary embedding: the cosines, then the sines.
  // Whether no later layer writes to the cache.
  bool last_writer = false;

  int rows() const { return static_cast<int>(tokens.size()); }

  // Links `tokens` to their `runs`, and frees the memory of the pass before.
  void begin();
  // A table that lasts for the whole pass.
  Table carry(int width);
  uint8_t* carry_bytes(size_t size) { return workspace_.for_pass.array<uint8_t>(size); }
  // Drops the tokens whose hidden states are not wanted. They are of no more use once they are in the cache.
  void keep_wanted();
  // Frees all that the methods below have given.
  void end_layer();

  Arena& scratch() { return workspace_.for_layer; }
  // A row for each token, or for each thread, with room to pad `width` to whole groups.
  Table token_table(int width) { return scratch().table(rows(), stride_for(width)); }
  Table thread_table(size_t width) { return scratch().table(pool.threads(), stride_for(width)); }
  Inputs inputs(const Linear& matrix, int rows);
  // Room for a copy of some rows of other inputs, which calibration has counted already.
  Inputs inputs_like(const Inputs& original, int rows);

  void normalise(const Norm& norm, const float* input, int size, float* output) const {
    kernels.normalise(input, size, norm.gain, norm.bias, norm.epsilon, norm.centred, output);
  }
  // Fills some groups of some rows of the inputs from `values`.
  void fill(const Inputs& inputs, int first_row, int rows, int first_group, int groups, const Table& values) const;
  // Fills one row. `values` has room for the matrix's columns, and is padded with zeros from `size` on.
  void fill_row(const Inputs& inputs, int row, float* values, int size) const;
  // Fills every row of each of the inputs that is not null.
  void fill(const Source& source, std::initializer_list<const Inputs*> all);
  void copy_row(const Inputs& from, int from_row, const Inputs& to, int to_row) const;

  // `beside` says how many matrices like this one share the job.
  Sweep sweep(const Matrix& matrix, int part_rows, size_t tokens, int beside = 1) const;
  void multiply(const Inputs& inputs, const Target& target);
  // The source's product with a matrix, in a table of its own.
  Table project(const Source& source, const Linear& matrix);

  // Calls body(row, thread) for each row, on one thread if a hand-over would cost more than it saves.
  template <class Body>
  void each_row(int rows, const Body& body) const {
    const int size = std::clamp(count_of(rows, pool.threads()), 4, kPage);
    pool.run(count_of(rows, size), [&](int task, int thread) {
      for (int row = task * size; row < std::min(rows, (task + 1) * size); ++row) body(row, thread);
    });
  }

  // Calls body(first_row, rows, column, thread) for each block of rows and each of `columns` tasks.
  template <class Body>
  void each_block(int rows, int columns, const Body& body) const {
    if (rows == 0) return;
    const int size = block_size(rows);
    pool.run(count_of(rows, size) * columns, [&](int task, int thread) {
      const int first = task / columns * size;
      body(first, std::min(size, rows - first), task % columns, thread);
    });
  }

  // Cuts rows into blocks of equal size, in whole tiles of every family's kernels.
  static int block_size(int rows) { return padded(count_of(rows, count_of(rows, kBlockTokens)), 12); }

 private:
  // An odd count of cache lines, so that the rows of a tile do not compete for the same sets.
  static size_t stride_for(size_t width) { return padded(width, kGroup) + 16; }

  Workspace& workspace_;
  Observations* observations_;
  std::vector<Table> carried_;
  std::vector<Inputs> observed_;
};

}  // namespace unspool
