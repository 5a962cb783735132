// One sequence's share of the cache.
//
// A recurrent state cannot be trimmed, and a window's old pages are freed. So a sequence can be forked where it ends,
// at its "snapshot", which is where its drafts began, and elsewhere only if it has all that the fork would read.
#pragma once

#include <array>

#include "cache/cache.h"

namespace unspool {

// Consecutive tokens that take the recurrent state from one page to another, or change it in place.
struct Span {
  int first = 0, count = 0;
  const float* from = nullptr;
  float* to = nullptr;
};

// The cache's mutex must be held for all but construction, destruction and `length`.
class Sequence {
 public:
  explicit Sequence(std::shared_ptr<Cache> cache) : cache_(std::move(cache)), groups_(cache_->pages_.size()) {}
  Sequence(const Sequence&) = delete;
  ~Sequence();

  const Cache* cache() const { return cache_.get(); }
  uint8_t* const* pages(int group) const { return groups_[group].pages.data(); }
  int length() const { return length_; }
  bool closed() const { return closed_; }

  // Whether the two are forks with the same tokens, and have nothing but keys and values.
  bool same_prefix_as(const Sequence& other) const;

  // Makes this empty sequence the longest beginning of another that can be restored, up to `length`.
  void inherit(const Sequence& parent, int length);
  // The most that feeding `count` tokens would add to the cache, where all after the first `sure` are drafts.
  size_t growth(int count, int sure) const;
  // Makes room for those tokens, and returns the spans before and after the snapshot. `advance` must follow.
  std::array<Span, 2> reserve(int count, int sure);
  void advance(int count) noexcept;
  void close() noexcept;

 private:
  friend class Transfer;

  struct Group {
    std::vector<uint8_t*> pages;
    int freed = 0;  // So many of the first pages have left the window, and are null.
  };
  static constexpr int kNoSnapshot = -1;

  bool recurrent() const { return cache_->layout_.state_floats > 0; }
  int first_page_seen(size_t group, int position) const;
  bool restorable(int length) const;
  void reserve_pages(size_t group, int count);
  Span write_state(int first, int count);
  void release_state(uint8_t*& state) noexcept;

  std::shared_ptr<Cache> cache_;
  std::vector<Group> groups_;
  uint8_t* state_ = nullptr;     // Null stands for zeros.
  uint8_t* replaced_ = nullptr;  // A shared state that this pass reads. Holding it keeps the others from writing it.
  uint8_t* snapshot_state_ = nullptr;
  int snapshot_ = kNoSnapshot;
  std::atomic<int> length_{0};
  bool closed_ = false;
};

}  // namespace unspool
