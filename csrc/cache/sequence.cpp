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
  if (recurrent()) return length >= sure_length_;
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
  if (length <= 0 || !parent.restorable(length)) return;
  const int sure_length = recurrent() ? parent.sure_length_ : length;
  for (size_t index = 0; index < groups_.size(); ++index) {
    Group& group = groups_[index];
    group.pages.resize(count_of(length, kPage));
    // The parent's earlier pages come along only if it has them all, which lets the child fork anywhere too.
    group.freed = parent.groups_[index].freed ? first_page_seen(index, sure_length) : 0;
    for (size_t page = group.freed; page < group.pages.size(); ++page) {
      Pages::share(group.pages[page] = parent.groups_[index].pages[page]);
    }
  }
  log_.assign(parent.log_.begin(), parent.log_.begin() + (length - sure_length));
  for (uint8_t* entry : log_) Pages::share(entry);
  state_ = parent.state_;
  if (state_) Pages::share(state_);
  sure_length_ = sure_length;
  guessed = std::max(0, parent.guessed - (parent.length_ - length));
  position_shift = parent.position_shift;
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
  if (!recurrent()) return bytes;
  const bool moves = sure && (!state_ || Pages::shared(state_));
  return bytes + moves * cache_->states_.page_bytes() + (count - sure) * cache_->log_entries_.page_bytes();
}

StateUpdate Sequence::reserve(int count, int sure) {
  for (size_t group = 0; group < groups_.size(); ++group) reserve_pages(group, count);
  newly_sure_ = sure;
  if (!recurrent()) return {};
  const size_t entries = logged() + count - sure;
  log_.reserve(entries);
  while (log_.size() < entries) log_.push_back(cache_->log_entries_.take());

  const float* from = state_ ? reinterpret_cast<const float*>(state_) : cache_->zero_state_.get();
  // A shared state is never copied: the layers read the old page and write a new one.
  if (sure && (!state_ || Pages::shared(state_))) {
    uint8_t* fresh = cache_->states_.take();
    release_state(replaced_);
    replaced_ = std::exchange(state_, fresh);
  }
  return {from, sure ? reinterpret_cast<float*>(state_) : nullptr, logged(), sure, log_.data()};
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
  while (pages.size() < needed) {
    pages.push_back(store.take());
    // Pages are saved whole, so the unused slots must not keep another client's keys and values.
    std::memset(pages.back(), 0, store.page_bytes());
  }
}

void Sequence::advance(int count) noexcept {
  // A draft model feeds its guesses one by one, and may take back all of them: only a sure token confirms drafts.
  if (newly_sure_) {
    release_log(logged());
    sure_length_ = length_ + newly_sure_;
  }
  length_ += count;
  release_state(replaced_);
  for (size_t index = 0; index < groups_.size(); ++index) {
    Group& group = groups_[index];
    for (; group.freed < first_page_seen(index, sure_length_); ++group.freed) {
      cache_->pages_[index].release(std::exchange(group.pages[group.freed], nullptr));
    }
  }
}

void Sequence::release_state(uint8_t*& state) noexcept {
  if (state) cache_->states_.release(std::exchange(state, nullptr));
}

void Sequence::release_log(size_t entries) noexcept {
  for (size_t i = 0; i < entries; ++i) cache_->log_entries_.release(log_[i]);
  log_.erase(log_.begin(), log_.begin() + entries);
}

void Sequence::close() noexcept {
  for (size_t index = 0; index < groups_.size(); ++index) {
    for (std::vector<uint8_t*>& pages = groups_[index].pages; !pages.empty(); pages.pop_back()) {
      if (pages.back()) cache_->pages_[index].release(pages.back());
    }
  }
  release_state(state_);
  release_state(replaced_);
  release_log(log_.size());
  closed_ = true;
}

}  // namespace unspool
