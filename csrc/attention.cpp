// Fills the cache, and shares out attention over it.
#include "transformer.h"

namespace unspool {
namespace {

int first_seen(int position, int window) { return window ? std::max(0, position + 1 - window) : 0; }

}  // namespace

size_t Transformer::head_offset(int layer, int head) const {
  return (size_t(layer) * shape_.kv_heads + head) * 2 * kPage * shape_.head_width() * (half_cache_ ? 2 : 4);
}

// Finishes one token's queries, keys and values, and puts them where attention reads them.
void Transformer::place_heads(int index, int row) {
  const Layer& layer = weights_.layers[index];
  const Token& token = tokens_[row];
  const int size = shape_.head_size, width = shape_.head_width(), group = shape_.group();
  const auto finish = [&](float* head, const Norm& norm, float scale, float* output) {
    if (norm.gain) kernels_.normalise(head, size, norm.gain, nullptr, shape_.epsilon, false, head);
    if (shape_.frequencies.empty()) {
      for (int i = 0; i < size; ++i) output[i] = head[i] * scale;
    } else {
      kernels_.turn(head, angles_[row], angles_[row] + size / 2, size / 2, scale, output);
    }
  };
  for (int head = 0; head < shape_.kv_heads; ++head) {
    float* key = qkv_[row] + (shape_.heads + head) * width;
    finish(key, layer.key_norm, 1, key);
    kernels_.remember(key, key + shape_.kv_heads * width, width, half_cache_, token.position % kPage,
                      token.page + head_offset(index, head));
    for (int i = 0; i < group; ++i) {
      finish(qkv_[row] + (head * group + i) * width, layer.query_norm, shape_.query_scales[index],
             queries_[head * tokens_.size() + row] + i * width);
    }
  }
}

// Heads come outermost, so that a thread meets the pages that sequences share while they are still in its cache.
void Transformer::plan_attention(int window) {
  attention_tasks_.clear();
  split_tasks_.clear();
  size_t whole_tasks = 0, slots = 0;
  for (const Run& run : runs_) whole_tasks += count_of(run.count, attention_tokens_) * shape_.kv_heads;
  // A few long sequences would leave threads idle, so their segments become tasks of their own.
  const bool split = pool_->threads() > 1 && whole_tasks < size_t{8} * pool_->threads();
  for (int head = 0; head < shape_.kv_heads; ++head) {
    for (const Run& run : runs_) {
      for (int first = 0; first < run.count; first += attention_tokens_) {
        const int count = std::min(attention_tokens_, run.count - first), position = run.position + first;
        const int begin = first_seen(position, window) / kSegment, end = count_of(position + count, kSegment);
        if (!split || end - begin == 1) {
          attention_tasks_.push_back({&run, first, count, head, begin, end, -1});
          continue;
        }
        split_tasks_.push_back({&run, first, count, head, begin, end, ptrdiff_t(slots)});
        for (int segment = begin; segment < end; ++segment, slots += count) {
          attention_tasks_.push_back({&run, first, count, head, segment, segment + 1, ptrdiff_t(slots)});
        }
      }
    }
  }
  partials_.reserve(slots);
}

// The task's tokens that see some of a segment: from the first to before the second.
std::pair<int, int> Transformer::seeing(const AttentionTask& task, int segment, int window) const {
  const int position = task.run->position + task.first, start = segment * kSegment;
  int end = task.count;
  while (first_seen(position + end - 1, window) >= start + kSegment) --end;
  return {std::max(0, start - position), end};
}

// Writes the results for one segment to `partials`, which has a row of partials_ for each of the task's tokens.
void Transformer::attend_segment(int layer, const AttentionTask& task, int segment, float* partials) const {
  const int window = shape_.windows[layer], group = shape_.group();
  const auto [low, high] = seeing(task, segment, window);
  int begin[kMostHeads], end[kMostHeads], rows = 0;
  for (int token = low; token < high; ++token) {
    const int position = task.run->position + task.first + token;
    for (int i = 0; i < group; ++i, ++rows) begin[rows] = first_seen(position, window), end[rows] = position + 1;
  }
  kernels_.attend({queries_[task.head * tokens_.size() + task.run->row + task.first + low], begin, end, rows,
                   shape_.head_width(), segment, task.run->pages, head_offset(layer, task.head), half_cache_,
                   partials + low * partials_.stride()});
}

// Folds the segments' results into `totals`, in order, and writes the outputs. partials_of(segment) gives each.
template <class Source>
void Transformer::combine(const AttentionTask& task, int window, float* totals, const Source& partials_of) {
  const int width = shape_.head_width(), stride = width + 16, group = shape_.group();
  for (int segment = task.first_segment, started = 0; segment < task.end_segment; ++segment) {
    const float* partials = partials_of(segment);
    const auto [low, high] = seeing(task, segment, window);
    for (int row = low * group; partials != totals && row < high * group; ++row) {
      if (row < started * group) {
        kernels_.merge(totals + row * stride, partials + row * stride, width);
      } else {
        std::copy_n(partials + row * stride, stride, totals + row * stride);
      }
    }
    started = high;
  }
  for (int token = 0; token < task.count; ++token) {
    float* output = attended_[task.run->row + task.first + token] + task.head * group * shape_.head_size;
    for (int i = 0; i < group; ++i, totals += stride, output += shape_.head_size) {
      const float inverse = 1 / totals[width + 1];
      for (int j = 0; j < shape_.head_size; ++j) output[j] = totals[j] * inverse;
    }
  }
}

void Transformer::attend(int layer) {
  const int window = shape_.windows[layer];
  if (window != planned_window_) plan_attention(window);
  planned_window_ = window;
  pool_->run(static_cast<int>(attention_tasks_.size()), [&](int index, int thread) {
    const AttentionTask& task = attention_tasks_[index];
    if (task.slot >= 0) return attend_segment(layer, task, task.first_segment, partials_[task.slot]);
    float* totals = scratch_[thread];
    combine(task, window, totals, [&](int segment) {
      float* partials = segment == task.first_segment ? totals : totals + task.count * partials_.stride();
      attend_segment(layer, task, segment, partials);
      return partials;
    });
  });
  each_row(static_cast<int>(split_tasks_.size()), [&](int index, int) {
    const AttentionTask& task = split_tasks_[index];
    combine(task, window, partials_[task.slot],
            [&](int segment) { return partials_[task.slot + size_t(segment - task.first_segment) * task.count]; });
  });
}

}  // namespace unspool
