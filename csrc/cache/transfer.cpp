// The parts of a sequence, and their copies.
#include "cache/transfer.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "memory.h"

namespace unspool {

std::vector<StatePart> parts_of(const CacheLayout& layout, int length) {
  std::vector<StatePart> parts;
  const int groups = static_cast<int>(layout.groups.size());
  for (int block = 0; block < length; block += kPartPositions) {
    const int end = std::min(block + kPartPositions, length);
    for (int group = 0; group < groups; ++group) {
      const int start = std::max(block, first_seen(length, layout.groups[group].window) / kPage * kPage);
      if (start >= end) continue;
      parts.push_back({group, start, end, count_of(end - start, kPage) * layout.groups[group].page_bytes});
    }
  }
  if (length && layout.state_floats) parts.push_back({groups, 0, length, layout.state_floats * sizeof(float)});
  return parts;
}

Transfer::Transfer(std::unique_ptr<Sequence> sequence)
    : length(sequence->length()),
      sequence_(std::move(sequence)),
      parts_(parts_of(sequence_->cache()->layout(), length)),
      filled_(parts_.size(), true),
      allocated_(parts_.size()) {}

Transfer::Transfer(std::shared_ptr<Cache> cache, int length)
    : length(length),
      sequence_(std::make_unique<Sequence>(cache)),
      parts_(parts_of(cache->layout(), length)),
      filled_(parts_.size(), false),
      allocated_(0) {
  sequence_->length_ = sequence_->sure_length_ = length;
  for (size_t group = 0; group < sequence_->groups_.size(); ++group) {
    sequence_->groups_[group].pages.resize(count_of(length, kPage));
    sequence_->groups_[group].freed = sequence_->first_page_seen(group, length);
  }
}

size_t Transfer::allocate(size_t bytes) {
  std::lock_guard lock(mutex_);
  if (!sequence_) return 0;
  Cache& cache = *sequence_->cache_;
  std::lock_guard cache_lock(cache.mutex());
  for (size_t taken = 0; allocated_ < parts_.size() && taken < bytes; ++allocated_) {
    const StatePart& part = parts_[allocated_];
    Pages& store = size_t(part.group) < cache.pages_.size() ? cache.pages_[part.group] : cache.states_;
    for (uint8_t** slot : slots(part)) {
      if (!*slot) *slot = store.take();
    }
    taken += part.bytes;
  }
  size_t left = 0;
  for (size_t part = allocated_; part < parts_.size(); ++part) left += parts_[part].bytes;
  return left;
}

bool Transfer::save(size_t part, uint8_t* data, size_t size) {
  std::lock_guard lock(mutex_);
  if (!sequence_) return false;
  const std::vector<uint8_t**> pages = checked_slots(part, size);
  if (!filled_[part]) throw std::invalid_argument("that part has not been restored");
  const size_t page_bytes = size / pages.size();
  for (size_t i = 0; i < pages.size(); ++i) std::memcpy(data + i * page_bytes, *pages[i], page_bytes);
  return true;
}

bool Transfer::restore(size_t part, const uint8_t* data, size_t size) {
  std::lock_guard lock(mutex_);
  if (!sequence_) return false;
  const std::vector<uint8_t**> pages = checked_slots(part, size);
  if (filled_[part]) throw std::invalid_argument("that part is filled already");
  const size_t page_bytes = size / pages.size();
  for (size_t i = 0; i < pages.size(); ++i) std::memcpy(*pages[i], data + i * page_bytes, page_bytes);
  filled_[part] = true;
  return true;
}

std::unique_ptr<Sequence> Transfer::finish() {
  std::lock_guard lock(mutex_);
  if (sequence_ && std::find(filled_.begin(), filled_.end(), false) != filled_.end()) {
    throw std::invalid_argument("a part has not been restored");
  }
  return std::move(sequence_);
}

void Transfer::close() {
  std::lock_guard lock(mutex_);
  sequence_.reset();
}

std::vector<uint8_t**> Transfer::slots(const StatePart& part) {
  if (size_t(part.group) == sequence_->groups_.size()) return {&sequence_->state_};
  std::vector<uint8_t**> found;
  for (int page = part.start / kPage; page < count_of(part.end, kPage); ++page) {
    found.push_back(&sequence_->groups_[part.group].pages[page]);
  }
  return found;
}

std::vector<uint8_t**> Transfer::checked_slots(size_t part, size_t size) {
  if (part >= allocated_) throw std::invalid_argument("there is no such part, or it has no pages yet");
  if (size != parts_[part].bytes) throw std::invalid_argument("the data is not of the part's size");
  return slots(parts_[part]);
}

}  // namespace unspool
