// The memory that a model's sequences keep between steps: keys and values in pages, and recurrent states.
#pragma once

#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>

#include "cache/pages.h"
#include "kernels/api.h"

namespace unspool {

// The most tokens that go through the layers together, unless that would cut a two-way span. It bounds scratch memory,
// and how far a window's pages overrun.
constexpr int kPassTokens = 512;

// Each layer claims its part while the model is built.
struct CacheLayout {
  // The attention layers that have one window. A page holds kPage positions of each of them.
  struct Group {
    int window;  // How many positions a token sees; 0 for all.
    size_t page_bytes;
  };
  struct Place {
    int group;
    size_t offset;  // In each of the group's pages.
  };

  Place add_keys_and_values(int window, size_t bytes);
  // Returns their offset in a sequence's state. `floats` is a multiple of 16.
  size_t add_state(size_t floats);
  // Likewise, in what the log keeps of each draft.
  size_t add_to_log(size_t floats);
  size_t total_bytes() const;

  std::vector<Group> groups;
  size_t state_floats = 0, log_floats = 0;
};

inline int first_seen(int position, int window) { return window && position >= window ? position + 1 - window : 0; }

class Cache {
 public:
  explicit Cache(const CacheLayout& layout);
  ~Cache();

  const CacheLayout& layout() const { return layout_; }
  // Held by whoever touches the pages, the sequences on them or their model.
  std::mutex& mutex() { return mutex_; }

  size_t used_bytes() const;
  // The most that a sequence of `length` tokens holds beyond what it shares with one forked at `shared`.
  size_t bytes_needed(size_t length, size_t shared) const;
  // What each draft holds beyond that, in the log.
  size_t draft_bytes() const { return log_entries_.page_bytes(); }
  // From now on, keep no memory for later.
  void wind_down() noexcept;

 private:
  friend class Sequence;
  friend class Transfer;

  const CacheLayout layout_;
  std::deque<Pages> pages_;  // For each group.
  Pages states_;             // A page is the state of all recurrent layers.
  Pages log_entries_;        // A page is one draft's inputs to all recurrent layers.
  const std::unique_ptr<float, void (*)(void*)> zero_state_;
  std::mutex mutex_;
};

}  // namespace unspool
