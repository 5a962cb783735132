// What the kernels of every CPU family offer, and the data layouts that they share with the rest of the library.
//
// Plain data only: an inline function here would be compiled with each family's instructions, and the linker could
// hand an older CPU the newer copy.
#pragma once

#include <cstddef>
#include <cstdint>

namespace unspool {

constexpr int kPanel = 16;     // Output rows that are interleaved, one to a lane.
constexpr int kGroup = 64;     // Inputs that are rotated and scaled together.
constexpr int kFewTokens = 4;  // Up to this many, a product waits for memory on any CPU.
constexpr int kPage = 16;      // Positions in a page of the cache.
constexpr int kSegment = 256;  // Positions under one softmax. Segments are merged in order.
constexpr int kMostHeadSize = 1024;

// Our own integer formats are rotated. Those named after GGUF's types keep a file's integers, and so cannot be.
enum class Format { kFloat32, kBfloat16, kInt8, kInt6, kInt4, kQ4_0, kQ5_0, kQ4_K, kQ5_K, kQ6_K };

// A panel holds 16 rows. Floats are [column][row]. Integers come in lines of 64 bytes, four for each row. A "quad" is
// four consecutive columns of each row, and a "run" is four quads. By the bits of a code:
//   8  A quad is a line.
//   6  A run is three lines. Their low bits are three quads, and their top bits, lowest first, make the fourth.
//   4  A line holds two quads, the first in its low bits.
//   5  The low bits are as with 4. After a group's eight lines, two more hold the top bits of eight quads each.
// A panel is a row of stripes, each a header and then its groups. A header holds, each for all 16 rows:
//   kInt8           one float scale
//   kInt6, kInt4    a bfloat16 scale for each group
//   kQ4_0, kQ5_0    a float16 scale for each span
//   kQ4_K, kQ5_K    a float16 unit of scales and one of minimums; then for each span, a byte of each
//   kQ6_K           a float16 unit and a gap as large; then for each span, a signed byte
struct Layout {
  int bits;
  int stripe_groups, header_bytes;
  int span;    // Columns under one scale.
  int offset;  // How much too high a code is. Where it is 0, a weight is scale * code - minimum.
};

// By Format.
constexpr Layout kLayouts[] = {{32, 1, 0, 0, 0},   {16, 1, 0, 0, 0},   {8, 1 << 18, 64, 64, 128}, {6, 2, 64, 64, 32},
                               {4, 2, 64, 64, 64}, {4, 1, 64, 32, 0},  {5, 1, 64, 32, 0},         {4, 4, 320, 32, 0},
                               {5, 4, 320, 32, 0}, {6, 4, 320, 16, 32}};

struct Activation {
  enum Kind { kSilu, kGeluTanh, kGelu, kRelu, kSquaredRelu, kSigmoid, kClampedSwiglu } kind;
  float alpha = 0, limit = 0;  // Of kClampedSwiglu.
};

// The 4-bit code book, plus 64. It is denser near zero, because rotated weights are close to Gaussian.
constexpr uint8_t kLevels[16] = {1, 16, 27, 36, 44, 51, 57, 63, 69, 75, 81, 88, 95, 103, 113, 126};

// Codes stay within these limits, so that AVX2 can multiply and add them in 16 bits. Every family keeps to them, so
// that all give the same bits. They make rounding about a tenth coarser.
//
// A "pair" is columns 2i and 2i + 1. Its two products, with 128 added to the weights, must not saturate. So its weights
// add up to kPairSum at most, and for its inputs x and y, in either order, x + kPairShare * y stays within 127.
constexpr int kPairSum = 170;
constexpr float kPairShare = (kPairSum - 127 + 128) / 255.0f;
// A "strand" is every other pair in a run of 16 columns. Its eight weights, and its eight inputs, are no longer than
// 181 as a vector, so their dot product is under 2^15. Rounding may add the square root of 2 to this.
constexpr float kStrandLength = 179.5f;
static_assert(kLevels[0] >= 64 - 63 && kLevels[15] <= 64 + 63, "4-bit weights keep to both limits only within 63");

struct Matrix {
  Format format;
  int rows;
  int columns;  // A multiple of kGroup.
  size_t panel_bytes;
  const uint8_t* data;
  const float* bias;   // One for each row of each panel, or null.
  const float* shift;  // Rotated formats multiply (input - shift) * scale. Both are given, or both are null.
  const float* scale;
  // A GGUF file may give the parts of one matrix different types. Then `rest` has the panels from `own_panels` on.
  const Matrix* rest = nullptr;
  int own_panels = 0;
  // Parts may need their input quantised in different ways. The copies follow each other; its own starts here.
  int input_group = 0;
};

// One group of one token's input to a quantised matrix. All the formats that are not rotated take the same.
struct Block {
  int8_t values[kGroup];
  float scales[2];  // Of each half. A rotated group has only the first.
  float masses[2];  // Minus the sum of each half, for formats with minimums.
  // Where the sum that begins with each run starts, so as to cancel the codes' offset. A family that adds in 16 bits
  // has one for each of the run's two strands.
  int32_t starts[kGroup / 16];
};

// Some tokens' input to a matrix: floats, [token][column], or for a quantised one Blocks, [group][token].
struct Input {
  void* data;
  size_t stride;  // Of the outer index, in floats or Blocks.
};

struct Product {
  const Matrix* matrix;
  int first_panel, panels;
  Input input;
  int tokens;
  float* output;  // Where the first panel of the first token goes.
  size_t output_stride;
  bool accumulate;
  float scale = 1;  // Of the product and its bias, before they are accumulated.
  // Unless this is 0, as many panels again are computed, this many panels further on. Some CPUs read two streams faster
  // than one. It needs a quantised matrix, a few tokens, and `Kernels::two_streams`.
  int pair_offset = 0;
  size_t pair_output = 0;  // From `output` to theirs.
};

// sums += left right, for plain arrays of floats. The columns are a multiple of 64.
struct FloatProduct {
  int rows, steps, columns;
  const float *left, *right;  // [rows][steps] and [steps][columns]
  float* sums;
  size_t left_stride, right_stride, sums_stride;
};

// A page holds each head's keys and then its values. As floats, they are [dimension][position] and
// [position][dimension]. As 8-bit codes, they follow a float scale for each key and then one for each value. The keys
// are a panel of kInt8 whose rows are positions, and each 16 dimensions of the values are one whose rows are
// dimensions, without the offset.
enum class CacheFormat { kFloat32, kFloat16, kInt8 };
constexpr int kPageScaleBytes = 2 * kPage * sizeof(float);

// Query rows of one sequence that share a key-value head, against one segment of its positions.
struct AttentionJob {
  const float* queries;  // [rows][width], from `store_query`.
  const int* begin;      // Each row sees the positions from begin to before end. Neither falls from row to row,
  const int* end;        // and each row sees some of the segment.
  int rows;
  int width;  // The head's size, padded to a multiple of 16.
  int segment;
  uint8_t* const* pages;
  size_t offset;  // Of the head in a page.
  CacheFormat format;
  float* partials;  // [rows][width + 16]: the weighted sum, then the largest score and the sum of the weights.
};

// Some tokens through one head of a linear recurrence, whose state S maps keys to values. For each token in turn,
//   S = decay S + key update^T,  output = S^T query.
// The update is rate * value, less rate * (decay S)^T key under the delta rule.
struct RecurrenceJob {
  const float* from;  // The state, [width / 16][key_size][16].
  float* to;          // It may be the same memory.
  int key_size;
  int width;  // The values' size, padded to a multiple of 16.
  bool delta_rule;
  int tokens;
  size_t stride;  // From one token to the next, in all the arrays below.
  const float *query, *key, *value, *decay, *rate;
  float* output;
};

struct Kernels {
  bool two_streams;
  // Layer norm if `centre`, else RMS norm. `gain` and `bias` may be null. Arrays are zero-padded to a multiple of 16.
  void (*normalise)(const float* input, int size, const float* gain, const float* bias, float epsilon, bool centre,
                    float* output);
  // Quantises values, [tokens][stride], that start at `first_group` of the matrix's columns.
  void (*quantise)(const Matrix& matrix, int first_group, int groups, int tokens, const float* values, size_t stride,
                   Input output);
  void (*multiply)(const Product& product);
  void (*add_product)(const FloatProduct& product);
  // values = activation(values), times `factors` unless that is null.
  void (*activate)(const Activation& activation, float* values, const float* factors, int size);
  // values = cap * tanh(values / cap)
  void (*soft_cap)(float* values, float cap, int size);
  // output = factor * values, plus `addend` unless that is null.
  void (*scale_add)(const float* values, float factor, const float* addend, int size, float* output);
  // The rotary embedding: turns each pair (i, i + pairs) by its angle, in place.
  void (*rotate_pairs)(float* values, const float* cosines, const float* sines, int pairs);
  void (*store_key_value)(const float* key, const float* value, int width, CacheFormat format, int slot, uint8_t* head);
  // Writes scale * query in the form that `attend` reads, which takes no more room than the floats.
  void (*store_query)(const float* query, float scale, int width, CacheFormat format, float* output);
  void (*attend)(const AttentionJob& job);
  // Folds the partial result of a later segment into that of the earlier ones.
  void (*merge)(float* total, const float* partial, int width);
  // Under CacheFormat::kInt8 the weighted sum is of rotated values, and this turns it back.
  void (*rotate_head)(float* head, int width);
  // One step of a depthwise convolution. `weights` is [taps][stride], and `bias` may be null.
  void (*convolve)(const float* const* inputs, int taps, const float* weights, size_t stride, const float* bias,
                   int size, float* output);
  void (*recur)(const RecurrenceJob& job);
};

}  // namespace unspool
