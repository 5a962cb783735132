// Sharing, copying on write, and freeing.
#include "cache/sequence.h"

#include <algorithm>
#include <utility>

#include "memory.h"

namespace unspool {

Sequence::~Sequence() {
  if (closed_) return;
  std::lock_guard lock(cache_->mutex());
  close();
}

int Sequence::first_page_seen(size_t group, int position) const {
  return first_seen(position, cache_->layout_.groups[group].window) / kPage;
}

bool Sequence::restorable(int length) const {
  if (recurrent()) return length == length_ || length == snapshot_;
  for (size_t group = 0; group < groups_.size(); ++group) {
    if (first_page_seen(group, length) < groups_[group].freed) return false;
  }
  return true;
}

bool Sequence::same_prefix_as(const Sequence& other) const {
  if (recurrent() || groups_.empty() || length_ == 0 || length_ != other.length_) return false;
  const size_t last = (length_ - 1) / kPage;
  return groups_[0].pages[last] && groups_[0].pages[last] == other.groups_[0].pages[last];
}

void Sequence::inherit(const Sequence& parent, int length) {
  if (!parent.restorable(length)) length = parent.snapshot_ <= length ? parent.snapshot_ : 0;
  if (length <= 0) return;
  for (size_t index = 0; index < groups_.size(); ++index) {
    Group& group = groups_[index];
    group.pages.resize(count_of(length, kPage));
    // The parent's earlier pages come along only if it has them all, which lets the child fork anywhere too.
    group.freed = parent.groups_[index].freed ? first_page_seen(index, length) : 0;
    for (size_t page = group.freed; page < group.pages.size(); ++page) {
      Pages::share(group.pages[page] = parent.groups_[index].pages[page]);
    }
  }
  state_ = length == parent.length_ ? parent.state_ : parent.snapshot_state_;
  if (state_) Pages::share(state_);
  length_ = length;
}

size_t Sequence::growth(int count, int sure) const {
  if (count == 0) return 0;
  size_t bytes = 0;
  for (size_t index = 0; index < groups_.size(); ++index) {
    const std::vector<uint8_t*>& pages = groups_[index].pages;
    const bool copies = length_ % kPage && Pages::shared(pages[length_ / kPage]);
    bytes +=
        (count_of(length_ + count, kPage) - count_of(length(), kPage) + copies) * cache_->pages_[index].page_bytes();
  }
  const bool moves = !state_ || Pages::shared(state_);
  const bool frees_snapshot = sure && snapshot_state_ && !Pages::shared(snapshot_state_);
  const int states = std::max(0, moves + (sure < count) - frees_snapshot);
  return bytes + states * cache_->states_.page_bytes();
}

std::array<Span, 2> Sequence::reserve(int count, int sure) {
  for (size_t group = 0; group < groups_.size(); ++group) reserve_pages(group, count);
  // A draft model feeds its guesses one by one, and may take back all of them: only a sure token moves the snapshot.
  if (sure) {
    release_state(snapshot_state_);
    snapshot_ = kNoSnapshot;
  }
  const Span before = write_state(0, sure);
  if (sure < count && snapshot_ == kNoSnapshot) {
    snapshot_ = length_ + sure;
    snapshot_state_ = state_;
    if (state_) Pages::share(state_);
  }
  return {before, write_state(sure, count - sure)};
}

void Sequence::reserve_pages(size_t group, int count) {
  std::vector<uint8_t*>& pages = groups_[group].pages;
  Pages& store = cache_->pages_[group];
  const size_t last = length_ / kPage, needed = count_of(length_ + count, kPage);
  if (length_ % kPage && Pages::shared(pages[last])) {
    uint8_t* copy = store.take();
    std::memcpy(copy, pages[last], store.page_bytes());
    store.release(pages[last]);
    pages[last] = copy;
  }
  if (needed > pages.capacity()) pages.reserve(2 * needed);
  while (pages.size() < needed) pages.push_back(store.take());
}

// A shared state is never copied: the layers read the old page and write a new one.
Span Sequence::write_state(int first, int count) {
  if (!count || !recurrent()) return {};
  const float* from = state_ ? reinterpret_cast<const float*>(state_) : cache_->zero_state_.get();
  if (!state_ || Pages::shared(state_)) {
    uint8_t* fresh = cache_->states_.take();
    if (state_ == snapshot_state_ || replaced_) {
      release_state(state_);  // The snapshot holds it.
    } else {
      replaced_ = state_;
    }
    state_ = fresh;
  }
  return {first, count, from, reinterpret_cast<float*>(state_)};
}

void Sequence::advance(int count) noexcept {
  length_ += count;
  release_state(replaced_);
  const int earliest_fork = snapshot_ == kNoSnapshot ? length() : snapshot_;
  for (size_t index = 0; index < groups_.size(); ++index) {
    Group& group = groups_[index];
    for (; group.freed < first_page_seen(index, earliest_fork); ++group.freed) {
      cache_->pages_[index].release(std::exchange(group.pages[group.freed], nullptr));
    }
  }
}

void Sequence::release_state(uint8_t*& state) noexcept {
  if (state) cache_->states_.release(std::exchange(state, nullptr));
}

void Sequence::close() noexcept {
  for (size_t index = 0; index < groups_.size(); ++index) {
    for (std::vector<uint8_t*>& pages = groups_[index].pages; !pages.empty(); pages.pop_back()) {
      if (pages.back()) cache_->pages_[index].release(pages.back());
    }
  }
  for (uint8_t** state : {&state_, &replaced_, &snapshot_state_}) release_state(*state);
  closed_ = true;
}

}  // namespace unspool
