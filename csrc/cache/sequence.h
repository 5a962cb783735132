// One sequence's share of the cache.
//
// A recurrent state cannot be trimmed, and a window's old pages are freed. So a sequence can be forked anywhere among
// its trailing drafts, and earlier only if it has all that the fork would read.
//
// Drafts never change the recurrent state. A log keeps their inputs to the recurrent layers, and the next step replays
// those that are still there. So taking drafts back copies nothing, and no token goes through a matrix twice.
#pragma once

#include "cache/cache.h"

namespace unspool {

// What some new tokens do to the recurrent state.
struct StateUpdate {
  const float* from;    // The state before the logged drafts.
  float* to;            // For the state after those and the sure tokens. It may be `from`, and is null if none is sure.
  int logged;           // How many drafts came before the new tokens.
  int sure;             // How many of the new tokens are not drafts.
  uint8_t* const* log;  // An entry for each logged draft, and then one to fill for each new draft.

  float* entry(int index) const { return reinterpret_cast<float*>(log[index]); }
  // Null for a sure token.
  float* new_entry(int token) const { return token < sure ? nullptr : entry(logged + token - sure); }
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
  // The longest beginning that needs no log.
  int unlogged_length() const { return length_ - logged(); }
  bool closed() const { return closed_; }

  // Whether the two are forks with the same tokens, and have nothing but keys and values.
  bool same_prefix_as(const Sequence& other) const;

  // Makes this empty sequence the first `length` tokens of another, if they can be restored.
  void inherit(const Sequence& parent, int length);
  // The most that feeding `count` tokens would add to the cache, where all after the first `sure` are drafts.
  size_t growth(int count, int sure) const;
  // Makes room for those tokens. `advance` must follow.
  StateUpdate reserve(int count, int sure);
  void advance(int count) noexcept;
  void close() noexcept;

  // How many trailing tokens only a prediction head has seen. The model cannot go on from such a sequence.
  int guessed = 0;
  // The last token's rotary position less its slot. A picture under M-RoPE lowers it, and drafts count on from there.
  int position_shift = 0;

 private:
  friend class Transfer;

  struct Group {
    std::vector<uint8_t*> pages;
    int freed = 0;  // So many of the first pages have left the window, and are null.
  };

  bool recurrent() const { return cache_->layout_.state_floats > 0; }
  int logged() const { return recurrent() ? length_ - sure_length_ : 0; }
  int first_page_seen(size_t group, int position) const;
  bool restorable(int length) const;
  void reserve_pages(size_t group, int count);
  void release_state(uint8_t*& state) noexcept;
  void release_log(size_t entries) noexcept;

  std::shared_ptr<Cache> cache_;
  std::vector<Group> groups_;
  uint8_t* state_ = nullptr;     // After the sure tokens. Null stands for zeros.
  uint8_t* replaced_ = nullptr;  // A shared state that this pass reads. Holding it keeps the others from writing it.
  std::vector<uint8_t*> log_;
  int sure_length_ = 0;  // The tokens after these are drafts.
  int newly_sure_ = 0;   // Between `reserve` and `advance`, how many of the new tokens are sure.
  std::atomic<int> length_{0};
  bool closed_ = false;
};

}  // namespace unspool
