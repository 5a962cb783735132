// Blocks of memory of one size, which sequences share until one of them writes.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

namespace unspool {

// Hands out pages from slabs that are large enough for huge pages.
class Pages {
 public:
  explicit Pages(size_t page_bytes);
  ~Pages() { wind_down(); }

  size_t page_bytes() const { return page_bytes_; }
  size_t used_bytes() const { return used_ * page_bytes_; }

  uint8_t* take();
  static void share(uint8_t* page) { ++header(page).holders; }
  static bool shared(uint8_t* page) { return header(page).holders > 1; }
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
};

}  // namespace unspool
