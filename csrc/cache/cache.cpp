// The stores of pages, and their accounts.
#include "cache/cache.h"

#include <algorithm>
#include <set>

#include "memory.h"

#ifndef _WIN32
#include <pthread.h>
#endif

namespace unspool {
namespace {

// A process forks only between steps. Otherwise the child would inherit a locked mutex, and no thread to unlock it.
class ForkGuard {
 public:
  static ForkGuard& get() {
    static ForkGuard* const guard = new ForkGuard;  // Never destroyed, since a model may outlive static objects.
    return *guard;
  }
  void add(std::mutex* mutex) {
    std::lock_guard lock(mutex_);
    guarded_.insert(mutex);
  }
  void remove(std::mutex* mutex) {
    std::lock_guard lock(mutex_);
    guarded_.erase(mutex);
  }

 private:
  ForkGuard() {
#ifndef _WIN32
    pthread_atfork([] { get().lock(); }, [] { get().unlock(); }, [] { get().unlock(); });
#endif
  }
  void lock() {
    mutex_.lock();
    for (std::mutex* mutex : guarded_) mutex->lock();
  }
  void unlock() {
    for (std::mutex* mutex : guarded_) mutex->unlock();
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::set<std::mutex*> guarded_;
};

}  // namespace

CacheLayout::Place CacheLayout::add_keys_and_values(int window, size_t bytes) {
  size_t index = 0;
  while (index < groups.size() && groups[index].window != window) ++index;
  if (index == groups.size()) groups.push_back({window, 0});
  groups[index].page_bytes += bytes;
  return {static_cast<int>(index), groups[index].page_bytes - bytes};
}

size_t CacheLayout::add_state(size_t floats) {
  state_floats += floats;
  return state_floats - floats;
}

size_t CacheLayout::add_to_log(size_t floats) {
  log_floats += floats;
  return log_floats - floats;
}

size_t CacheLayout::total_bytes() const {
  size_t bytes = state_floats * sizeof(float);
  for (const Group& group : groups) bytes += group.page_bytes;
  return bytes;
}

Cache::Cache(const CacheLayout& layout)
    : layout_(layout),
      states_(layout.state_floats * sizeof(float)),
      log_entries_(layout.log_floats * sizeof(float)),
      zero_state_(static_cast<float*>(std::calloc(layout.state_floats + 1, sizeof(float))), std::free) {
  if (!zero_state_) throw std::bad_alloc();
  for (const CacheLayout::Group& group : layout.groups) pages_.emplace_back(group.page_bytes);
  ForkGuard::get().add(&mutex_);
}

Cache::~Cache() { ForkGuard::get().remove(&mutex_); }

size_t Cache::used_bytes() const {
  size_t bytes = states_.used_bytes() + log_entries_.used_bytes();
  for (const Pages& pages : pages_) bytes += pages.used_bytes();
  return bytes;
}

size_t Cache::bytes_needed(size_t length, size_t shared) const {
  // A page that the fork point cuts is copied on the first write, so only whole pages count as shared.
  const size_t own_pages = count_of(length, kPage) - std::min(shared, length) / kPage;
  size_t bytes = length ? states_.page_bytes() : 0;
  for (const CacheLayout::Group& group : layout_.groups) {
    const size_t most_pages = group.window ? count_of(size_t(group.window) + kPassTokens, kPage) + 1 : own_pages;
    bytes += std::min(own_pages, most_pages) * group.page_bytes;
  }
  return bytes;
}

void Cache::wind_down() noexcept {
  states_.wind_down();
  log_entries_.wind_down();
  for (Pages& pages : pages_) pages.wind_down();
}

}  // namespace unspool
