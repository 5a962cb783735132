// Copies a sequence's memory out of the cache, or a saved sequence into it, part by part and while the model runs.
#pragma once

#include "cache/sequence.h"

namespace unspool {

// The most positions in one part. Sequences that begin alike have the same whole parts.
constexpr int kPartPositions = 4 * kPage;

// One group's pages for the positions from `start` to `end`, or the recurrent state after `end` tokens.
struct StatePart {
  int group;  // For the recurrent state, the count of groups.
  int start, end;
  size_t bytes;
};

// All that a sequence of this length needs to go on, in the order of `end`.
std::vector<StatePart> parts_of(const CacheLayout& layout, int length);

// Any thread may call its methods, without the cache's mutex. Copying never takes that mutex, so it waits for no step:
// pages that are saved are shared, so nobody writes them, and those that are restored are nobody else's yet.
class Transfer {
 public:
  // To save a sequence that nobody else holds, and that has no log.
  explicit Transfer(std::unique_ptr<Sequence> sequence);
  // To restore one: call `allocate` until it returns 0, `restore` for each part, and then `finish`.
  Transfer(std::shared_ptr<Cache> cache, int length);

  // Takes pages for about `bytes` more, and returns how many bytes are still without.
  size_t allocate(size_t bytes);
  // These two return false once the transfer is closed.
  bool save(size_t part, uint8_t* data, size_t size);
  bool restore(size_t part, const uint8_t* data, size_t size);
  // Null if the transfer is closed.
  std::unique_ptr<Sequence> finish();
  void close();

  const int length;

 private:
  // The places in the sequence that hold a part's pages.
  std::vector<uint8_t**> slots(const StatePart& part);
  std::vector<uint8_t**> checked_slots(size_t part, size_t size);

  std::mutex mutex_;
  std::unique_ptr<Sequence> sequence_;
  const std::vector<StatePart> parts_;
  std::vector<bool> filled_;
  size_t allocated_;  // So many of the first parts have their pages.
};

}  // namespace unspool
