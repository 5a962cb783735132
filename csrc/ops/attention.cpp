// Softmax attention over the paged cache.
#include <cmath>

#include "ops/op.h"
#include "pack/panel.h"

namespace unspool {
namespace {

constexpr int kTaskRows = 96;              // Queries that share a segment while it is in the CPU's cache.
constexpr size_t kMostPartials = 1 << 24;  // In floats. Past this, sequences read shared pages each for itself.

// Some tokens of one run.
struct Piece {
  uint8_t* const* pages;
  const Token* tokens;
  int position, count;
  int query_row, output_row;  // They differ where the pass has dropped its unwanted tokens in between.
  int first_segment, end_segment;
  bool brief;           // Whether it is so few queries that others should join them.
  ptrdiff_t slot = -1;  // Where its results wait among the partials, if each segment is a task of its own.
};

// The work for each key-value head: one piece whole, or one segment for the pieces that share its pages.
struct Task {
  static constexpr int kWhole = -1;
  int segment;
  std::vector<const Piece*> pieces;
  int tokens;
};

struct Plan {
  std::vector<Piece> pieces;
  std::vector<Task> tasks;
  std::vector<const Piece*> split;
  size_t slots = 0;
};

int find_rope(const Spec& spec, Builder& builder) {
  Rope rope{{}, spec.number("scale")};
  for (const Spec& frequency : spec["frequencies"].items)
    rope.frequencies.push_back(static_cast<float>(frequency.value));
  for (size_t i = 0; i < builder.ropes.size(); ++i) {
    if (builder.ropes[i].frequencies == rope.frequencies && builder.ropes[i].scale == rope.scale)
      return static_cast<int>(i);
  }
  builder.ropes.push_back(rope);
  return static_cast<int>(builder.ropes.size()) - 1;
}

class Attention : public Op {
 public:
  Attention(const Spec& spec, Builder& builder)
      : heads_(spec.count("heads", kMostHeads)),
        kv_heads_(spec.count("kv_heads", heads_)),
        group_(heads_ / kv_heads_),
        size_(spec.count("head_size", kMostHeadSize)),
        width_(padded(size_, 16)),
        window_(spec.count("window", kMostPositions, 0)),
        shared_tokens_(std::max(1, kTaskRows / group_)),
        task_tokens_(std::min(shared_tokens_, kPage)),
        writes_(!spec.find("keys_of")),
        first_slot_(writes_ ? builder.first_slot : 0),
        gated_(spec.flag("gated")),
        gates_at_((heads_ + (writes_ ? 2 * kv_heads_ : 0)) * width_),
        scale_(spec.number("scale")),
        growth_(spec.number("scale_growth")),
        growth_period_(spec.count("growth_period", kMostPositions)),
        qkv_(builder.weights.projection(spec["qkv"], gates_at_ + (gated_ ? heads_ * width_ : 0), builder.width)),
        out_(builder.weights.matrix(spec["out"], builder.width, heads_ * size_)),
        query_norm_(builder.weights.optional_norm(spec.find("query_norm"), size_)),
        key_norm_(builder.weights.optional_norm(spec.find("key_norm"), size_)),
        value_norm_(builder.weights.optional_norm(spec.find("value_norm"), size_)),
        sinks_(builder.weights.optional_vector(spec.find("sinks"), heads_)) {
    require(heads_ % kv_heads_ == 0, "these head counts");
    if (const Spec* rope = spec.find("rope")) {
      rope_ = find_rope(*rope, builder);
      pairs_ = static_cast<int>(builder.ropes[rope_].frequencies.size());
      require(2 * pairs_ <= size_, "more rotary frequencies than a head has pairs");
    }
    if (writes_) {
      cache_ = {{}, kv_heads_, size_, window_, builder.cache_format};
      cache_.place = builder.cache.add_keys_and_values(window_, kv_heads_ * head_bytes());
      builder.keys_and_values[qkv_.name] = cache_;
    } else {
      const std::string& owner = spec["keys_of"].text;
      require(builder.keys_and_values.count(owner), "the keys of " + owner);
      cache_ = builder.keys_and_values.at(owner);
      require(cache_.heads == kv_heads_ && cache_.head_size == size_ && cache_.window == window_,
              "the keys of " + owner);
    }
  }

  void run(Pass& pass, const Source& source, const Target& target) const override {
    const Table qkv = pass.project(source, qkv_);
    // [key-value head][token][query head of the group]
    const Queries queries{pass.scratch().table(size_t(kv_heads_) * pass.rows(), group_ * width_), pass.rows()};
    pass.each_row(pass.rows(), [&](int row, int) { place_heads(pass, qkv[row], row, queries); });

    std::vector<int> query_rows;
    for (const Run& run : pass.runs) query_rows.push_back(run.row + (pass.last_writer ? run.count - run.wanted : 0));
    if (pass.last_writer) pass.keep_wanted();
    const Table attended = pass.token_table(heads_ * size_);
    attend(pass, query_rows, {pass.kernels, queries, qkv, attended});

    const Inputs inputs = pass.inputs(out_, pass.rows());
    pass.each_row(pass.rows(), [&](int row, int) { pass.fill_row(inputs, row, attended[row], heads_ * size_); });
    pass.multiply(inputs, target);
  }

 private:
  struct Queries {
    Table table;
    int rows;

    float* at(int head, int row) const { return table[size_t(head) * rows + row]; }
  };
  struct Work {
    const Kernels& kernels;
    Queries queries;
    Table qkv, attended;
  };

  bool rounded() const { return cache_.format == CacheFormat::kInt8; }
  size_t head_bytes() const {
    const size_t values = size_t{2} * kPage * width_;
    return rounded() ? kPageScaleBytes + values : values * (cache_.format == CacheFormat::kFloat16 ? 2 : 4);
  }
  size_t head_offset(int head) const { return cache_.place.offset + head * head_bytes(); }
  // A token's results for the query heads of one group.
  size_t partial_stride() const { return size_t(group_) * (width_ + 16); }

  // Finishes one token's queries, keys and values, and puts them where attention reads them.
  void place_heads(const Pass& pass, float* qkv, int row, const Queries& queries) const {
    const Token& token = pass.tokens[row];
    const auto finish = [&](float* head, const std::optional<Norm>& norm) {
      if (norm) pass.normalise(*norm, head, size_, head);
      if (pairs_) pass.kernels.rotate_pairs(head, pass.angles[rope_][row], pass.angles[rope_][row] + pairs_, pairs_);
    };
    for (int head = 0; writes_ && head < kv_heads_; ++head) {
      float *key = qkv + (heads_ + head) * width_, *value = key + kv_heads_ * width_;
      const auto store = [&](uint8_t* const* pages) {
        uint8_t* page = pages[token.position / kPage];
        pass.kernels.store_key_value(key, value, width_, cache_.format, token.position % kPage,
                                     page + head_offset(head));
      };
      finish(key, key_norm_);
      if (value_norm_) pass.normalise(*value_norm_, value, size_, value);
      store(token.run->pages(cache_.place.group));
      if (token.position != token.run->position) continue;
      for (const Sequence* branch : token.run->branches) store(branch->pages(cache_.place.group));
    }
    float scale = scale_;
    if (growth_ != 0) scale *= 1 + growth_ * static_cast<float>(std::log1p(token.coordinates[0] / growth_period_));
    for (int head = 0; head < heads_; ++head) {
      float* query = qkv + head * width_;
      finish(query, query_norm_);
      float* stored = queries.at(head / group_, row) + head % group_ * width_;
      pass.kernels.store_query(query, scale, width_, cache_.format, stored);
    }
  }

  void attend(Pass& pass, const std::vector<int>& query_rows, const Work& work) const {
    const Plan plan = make_plan(pass, query_rows);
    const int tasks = static_cast<int>(plan.tasks.size()), split = static_cast<int>(plan.split.size());
    const Table partials = pass.scratch().table(kv_heads_ * plan.slots, partial_stride());
    const Table scratch = pass.thread_table(2 * shared_tokens_ * partial_stride());
    const auto slot = [&](int head, const Piece& piece, int segment) {
      return partials[head * plan.slots + piece.slot + size_t(segment - piece.first_segment) * piece.count];
    };
    // Heads come outermost, so that a thread meets pages again while they are still in its cache.
    pass.pool.run(kv_heads_ * tasks, [&](int index, int thread) {
      const int head = index / tasks;
      const Task& task = plan.tasks[index % tasks];
      const Piece& piece = *task.pieces[0];
      if (task.segment == Task::kWhole) return attend_whole(work, head, piece, scratch[thread]);
      if (task.pieces.size() == 1)
        return attend_segment(work, head, piece, task.segment, slot(head, piece, task.segment));
      const float* results = attend_shared(work, head, task, scratch[thread]);
      for (const Piece* each : task.pieces) {
        std::copy_n(results, each->count * partial_stride(), slot(head, *each, task.segment));
        results += each->count * partial_stride();
      }
    });
    pass.each_row(kv_heads_ * split, [&](int index, int) {
      const int head = index / split;
      const Piece& piece = *plan.split[index % split];
      combine(work, head, piece, slot(head, piece, piece.first_segment),
              [&](int segment) { return slot(head, piece, segment); });
    });
  }

  Plan make_plan(const Pass& pass, const std::vector<int>& query_rows) const {
    Plan plan;
    std::map<const uint8_t*, int> readers;
    for (size_t index = 0; index < pass.runs.size(); ++index) {
      const Run& run = pass.runs[index];
      for (int first = 0; first < run.count; first += task_tokens_) {
        const int count = std::min(task_tokens_, run.count - first), position = run.position + first;
        const Token* tokens = &pass.tokens[run.row + first];
        plan.pieces.push_back({run.pages(cache_.place.group), tokens, position, count, query_rows[index] + first,
                               run.row + first, first_seen(position, window_) / kSegment,
                               count_of(tokens[count - 1].visible_end, kSegment),
                               run.count <= task_tokens_ && 2 * count <= shared_tokens_});
        ++readers[shareable(plan.pieces.back(), 0)];
      }
    }
    // A few long sequences would leave threads idle.
    const bool few = pass.pool.threads() > 1 && plan.pieces.size() * kv_heads_ < size_t{8} * pass.pool.threads();
    std::map<const uint8_t*, size_t> latest_task;
    for (Piece& piece : plan.pieces) {
      const bool has_room = kv_heads_ * plan.slots * partial_stride() < kMostPartials;
      const bool shares = has_room && shareable(piece, 0) && readers[shareable(piece, 0)] > 1;
      if (!shares && (!few || piece.end_segment - piece.first_segment == 1)) {
        plan.tasks.push_back({Task::kWhole, {&piece}, piece.count});
        continue;
      }
      piece.slot = plan.slots;
      plan.split.push_back(&piece);
      for (int segment = piece.first_segment; segment < piece.end_segment; ++segment, plan.slots += piece.count) {
        const uint8_t* page = shareable(piece, segment);
        if (!page || !latest_task.count(page) || plan.tasks[latest_task[page]].tokens + piece.count > shared_tokens_) {
          latest_task[page] = plan.tasks.size();
          plan.tasks.push_back({segment, {}, 0});
        }
        plan.tasks[latest_task[page]].pieces.push_back(&piece);
        plan.tasks[latest_task[page]].tokens += piece.count;
      }
    }
    return plan;
  }

  // A segment's last page, if the piece is brief and sees the whole segment; otherwise null. Sequences that share a
  // page have the same keys and values in all before it.
  const uint8_t* shareable(const Piece& piece, int segment) const {
    const int end = (segment + 1) * kSegment;
    return !window_ && piece.brief && end <= piece.position ? piece.pages[end / kPage - 1] : nullptr;
  }

  // The piece's tokens that see some of a segment: from the first to before the second.
  std::pair<int, int> seeing(const Piece& piece, int segment) const {
    const int start = segment * kSegment;
    int first = 0, end = piece.count;
    while (piece.tokens[first].visible_end <= start) ++first;
    while (first_seen(piece.position + end - 1, window_) >= start + kSegment) --end;
    return {first, end};
  }

  void attend_whole(const Work& work, int head, const Piece& piece, float* totals) const {
    combine(work, head, piece, totals, [&](int segment) {
      float* result = segment == piece.first_segment ? totals : totals + piece.count * partial_stride();
      attend_segment(work, head, piece, segment, result);
      return result;
    });
  }

  // Writes the results for one segment to `partials`, which has a row for each of the piece's tokens.
  void attend_segment(const Work& work, int head, const Piece& piece, int segment, float* partials) const {
    const auto [low, high] = seeing(piece, segment);
    int begin[kMostHeads], end[kMostHeads], rows = 0;
    for (const Token* token = piece.tokens + low; token < piece.tokens + high; ++token) {
      std::fill_n(begin + rows, group_, std::max(first_slot_, first_seen(token->position, window_)));
      std::fill_n(end + rows, group_, token->visible_end);
      rows += group_;
    }
    work.kernels.attend({work.queries.at(head, piece.query_row + low), begin, end, rows, width_, segment, piece.pages,
                         head_offset(head), cache_.format, partials + low * partial_stride()});
  }

  // Reads a segment once for all the task's pieces. Returns their results, in order.
  const float* attend_shared(const Work& work, int head, const Task& task, float* scratch) const {
    const Piece& first = *task.pieces[0];
    float* queries = scratch;
    for (const Piece* piece : task.pieces) {
      queries = std::copy_n(work.queries.at(head, piece->query_row), piece->count * group_ * width_, queries);
    }
    int begin[kTaskRows], end[kTaskRows];
    std::fill_n(begin, kTaskRows, first_slot_);
    std::fill_n(end, kTaskRows, first.position);
    work.kernels.attend({scratch, begin, end, task.tokens * group_, width_, task.segment, first.pages,
                         head_offset(head), cache_.format, queries});
    return queries;
  }

  // Folds the segments' results into `totals`, in order, and writes the outputs. partials_of(segment) gives each.
  template <class Partials>
  void combine(const Work& work, int kv_head, const Piece& piece, float* totals, const Partials& partials_of) const {
    const int stride = width_ + 16;
    for (int segment = piece.first_segment, started = 0; segment < piece.end_segment; ++segment) {
      const float* partials = partials_of(segment);
      const auto [low, high] = seeing(piece, segment);
      for (int row = low * group_; partials != totals && row < high * group_; ++row) {
        if (row < started * group_) {
          work.kernels.merge(totals + row * stride, partials + row * stride, width_);
        } else {
          std::copy_n(partials + row * stride, stride, totals + row * stride);
        }
      }
      started = high;
    }
    for (int token = 0; token < piece.count; ++token) {
      for (int head = kv_head * group_; head < (kv_head + 1) * group_; ++head, totals += stride) {
        float weight = totals[width_ + 1];
        if (sinks_) weight += static_cast<float>(std::exp(std::min(double{sinks_[head]} - totals[width_], 80.0)));
        const float inverse = 1 / weight;
        if (rounded()) work.kernels.rotate_head(totals, width_);
        const float* values = totals;
        if (gated_) {
          float* gate = work.qkv[piece.query_row + token] + gates_at_ + head * width_;
          work.kernels.activate({Activation::kSigmoid}, gate, totals, width_);
          values = gate;
        }
        float* output = work.attended[piece.output_row + token] + head * size_;
        for (int i = 0; i < size_; ++i) output[i] = values[i] * inverse;
      }
    }
  }

  const int heads_, kv_heads_, group_, size_;
  const int width_;  // A head's size, padded. Every head of `qkv_` has this many rows.
  const int window_;
  const int shared_tokens_, task_tokens_;  // The most in a task of several pieces, and in a piece.
  const bool writes_;                      // Or it reads the keys and values of an earlier layer.
  const int first_slot_;
  const bool gated_;
  const int gates_at_;
  const float scale_, growth_;
  const int growth_period_;
  const Linear qkv_, out_;
  const std::optional<Norm> query_norm_, key_norm_, value_norm_;
  const float* const sinks_;
  int rope_ = 0, pairs_ = 0;
  KeysAndValues cache_;
};

}  // namespace

std::unique_ptr<Op> make_attention(const Spec& spec, Builder& builder) {
  return std::make_unique<Attention>(spec, builder);
}

}  // namespace unspool
