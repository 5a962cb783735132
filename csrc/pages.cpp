// Allocation, sharing and copying of the cache's pages.
#include "pages.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "kernels/api.h"
#include "memory.h"

#ifndef _WIN32
#include <pthread.h>
#include <sys/mman.h>
#endif

namespace unspool {
namespace {

constexpr int kHugePage = 2 << 20;

// Memory is zeroed: attention multiplies a page's unused slots too, and leftovers could be slow subnormals.
#if defined(_WIN32) || defined(UNSPOOL_SANITIZE)
uint8_t* allocate_slab(size_t bytes) {
  return static_cast<uint8_t*>(std::memset(::operator new(bytes, std::align_val_t{64}), 0, bytes));
}
void free_slab(uint8_t* memory, size_t) { ::operator delete(memory, std::align_val_t{64}); }
#else
uint8_t* allocate_slab(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return static_cast<uint8_t*>(memory);
}
void free_slab(uint8_t* memory, size_t bytes) { munmap(memory, bytes); }
#endif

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

Pages::Pages(size_t page_bytes)
    : page_bytes_(page_bytes),
      slab_bytes_(padded(16 * (page_bytes + sizeof(Header)), kHugePage)),
      slab_pages_(slab_bytes_ / (page_bytes + sizeof(Header))) {
  ForkGuard::get().add(&mutex_);
}

Pages::~Pages() {
  ForkGuard::get().remove(&mutex_);
  wind_down();
}

uint8_t* Pages::take() {
  if (open_.empty()) {
    std::map<uint64_t, Slab> fresh;  // Joins the others only when nothing more can throw.
    Slab& slab = fresh[next_slab_++];
    slab.free.reserve(slab_pages_);
    slab.memory = allocate_slab(slab_bytes_);
    for (size_t i = slab_pages_; i > 0; --i) {
      slab.free.push_back(slab.memory + i * (page_bytes_ + sizeof(Header)) - page_bytes_);
    }
    open_.merge(fresh);
  }
  auto& [age, slab] = *open_.begin();
  uint8_t* page = slab.free.back();
  slab.free.pop_back();
  header(page) = {1, age};
  if (slab.free.empty()) full_.insert(open_.extract(open_.begin()));
  ++used_;
  return page;
}

void Pages::release(uint8_t* page) noexcept {
  if (--header(page).holders) return;
  --used_;
  const uint64_t age = header(page).slab;
  open_.insert(full_.extract(age));
  std::vector<uint8_t*>& free = open_.find(age)->second.free;
  free.push_back(page);
  if (free.size() == slab_pages_) trim();
}

void Pages::trim() noexcept {
  size_t spare = 0;
  for (auto slab = open_.begin(); slab != open_.end();) {
    if (slab->second.free.size() == slab_pages_ && (spare += slab_bytes_) > spare_bytes_) {
      free_slab(slab->second.memory, slab_bytes_);
      slab = open_.erase(slab);
    } else {
      ++slab;
    }
  }
}

void Pages::wind_down() noexcept {
  spare_bytes_ = 0;
  trim();
}

Sequence::~Sequence() {
  if (pages_.empty()) return;
  std::lock_guard lock(store_->mutex());
  close();
}

void Sequence::inherit(const Sequence& parent, int length) {
  pages_.assign(parent.pages_.begin(), parent.pages_.begin() + count_of(length, kPage));
  for (uint8_t* page : pages_) store_->share(page);
  length_ = length;
}

void Sequence::reserve(int count) {
  const size_t last = length_ / kPage, needed = count_of(length_ + count, kPage);
  if (count && length_ % kPage && store_->shared(pages_[last])) {
    uint8_t* copy = store_->take();
    std::memcpy(copy, pages_[last], store_->page_bytes());
    store_->release(pages_[last]);
    pages_[last] = copy;
  }
  if (needed > pages_.capacity()) pages_.reserve(2 * needed);
  while (pages_.size() < needed) pages_.push_back(store_->take());
}

void Sequence::close() noexcept {
  for (; !pages_.empty(); pages_.pop_back()) store_->release(pages_.back());
  closed_ = true;
}

}  // namespace unspool
