// Allocation of the cache's pages.
#include "cache/pages.h"

#include <algorithm>
#include <cstring>

#include "memory.h"

#ifndef _WIN32
#include <sys/mman.h>
#endif

namespace unspool {
namespace {

constexpr int kHugePage = 2 << 20;

// Memory is zeroed, since a state's padding is never written.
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

size_t slab_bytes_for(size_t page_bytes) {
  constexpr size_t kUsualBytes = 32 << 20;
  return padded(page_bytes * std::clamp<size_t>(kUsualBytes / page_bytes, 1, 16), kHugePage);
}

}  // namespace

Pages::Pages(size_t page_bytes)
    : page_bytes_(page_bytes),
      slab_bytes_(slab_bytes_for(page_bytes + sizeof(Header))),
      slab_pages_(slab_bytes_ / (page_bytes + sizeof(Header))) {}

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

}  // namespace unspool
