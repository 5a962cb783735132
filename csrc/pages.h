// The key-value cache: pages that sequences share until one of them writes.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace unspool {

// Hands out pages, each of kPage positions of every layer, from slabs that are large enough for huge pages.
class Pages {
 public:
  explicit Pages(size_t page_bytes);
  ~Pages();

  size_t page_bytes() const { return page_bytes_; }
  size_t used_bytes() const { return used_ * page_bytes_; }
  // Held by whoever touches the pages, the sequences on them or their model.
  std::mutex& mutex() { return mutex_; }

  uint8_t* take();
  void share(uint8_t* page) { ++header(page).holders; }
  bool shared(uint8_t* page) { return header(page).holders > 1; }
  void release(uint8_t* page) noexcept;
  // From now on, keep no empty slab.
  void wind_down() noexcept;

 private:
  struct Slab {
    uint8_t* memory;
    std::vector<uint8_t*> free;
  };
  struct alignas(64) Header {
    size_t holders;
    uint64_t slab;
  };
  static Header& header(uint8_t* page) { return reinterpret_cast<Header*>(page)[-1]; }
  void trim() noexcept;

  const size_t page_bytes_, slab_bytes_, slab_pages_;
  size_t spare_bytes_ = size_t{64} << 20;  // Empty slabs are kept up to this, since fresh memory costs page faults.
  std::atomic<size_t> used_{0};
  std::map<uint64_t, Slab> open_, full_;  // By age. The oldest is filled first, so that the others can empty.
  uint64_t next_slab_ = 0;
  std::mutex mutex_;
};

// One sequence's cache. The pages' mutex must be held for all but construction and destruction.
class Sequence {
 public:
  explicit Sequence(std::shared_ptr<Pages> store) : store_(std::move(store)) {}
  Sequence(const Sequence&) = delete;
  ~Sequence();

  const Pages* store() const { return store_.get(); }
  uint8_t* const* pages() const { return pages_.data(); }
  int length() const { return length_; }
  bool closed() const { return closed_; }

  // Makes this empty sequence the first `length` positions of another.
  void inherit(const Sequence& parent, int length);
  // Makes the next `count` positions writable.
  void reserve(int count);
  void advance(int count) { length_ += count; }
  void close() noexcept;

 private:
  std::shared_ptr<Pages> store_;
  std::vector<uint8_t*> pages_;
  std::atomic<int> length_{0};
  bool closed_ = false;
};

}  // namespace unspool
