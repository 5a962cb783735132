// Scratch memory, and the arithmetic of padding.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

namespace unspool {

template <class T>
constexpr T count_of(T size, int unit) {
  return (size + unit - 1) / unit;
}

template <class T>
constexpr T padded(T size, int unit) {
  return count_of(size, unit) * unit;
}

// Rows in memory that somebody else owns.
struct Table {
  float* data = nullptr;
  size_t stride = 0;

  float* operator[](size_t row) const { return data + row * stride; }
};

// Hands out uninitialised, aligned memory, and takes it all back at once. It grows to the most that was ever taken, so
// a step allocates nothing, and each layer works in addresses that the layer before has left in the CPU's cache.
class Arena {
 public:
  void* take(size_t bytes) {
    bytes = padded(bytes, kLine);
    used_ += bytes;
    if (used_ <= capacity_) return memory_.get() + used_ - bytes;
    return overflow_.emplace_back(allocate(bytes)).get();
  }

  template <class T>
  T* array(size_t size) {
    return static_cast<T*>(take(size * sizeof(T)));
  }
  Table table(size_t rows, size_t stride) { return {array<float>(rows * stride), stride}; }

  void clear() {
    overflow_.clear();
#ifndef UNSPOOL_SANITIZE  // The sanitizer finds an overrun only between separate allocations.
    if (used_ > capacity_) {
      capacity_ = 0;
      memory_.reset();
      memory_ = allocate(used_ + used_ / 4);
      capacity_ = used_ + used_ / 4;
    }
#endif
    used_ = 0;
  }

 private:
  static constexpr int kLine = 64;
  struct Free {
    void operator()(char* data) const { ::operator delete(data, std::align_val_t{kLine}); }
  };
  using Memory = std::unique_ptr<char, Free>;

  static Memory allocate(size_t bytes) {
    Memory memory(static_cast<char*>(::operator new(bytes, std::align_val_t{kLine})));
#ifdef UNSPOOL_SANITIZE
    std::memset(memory.get(), 0xff, bytes);  // NaNs, which show where padding was not cleared.
#endif
    return memory;
  }

  Memory memory_;
  std::vector<Memory> overflow_;
  size_t capacity_ = 0, used_ = 0;
};

}  // namespace unspool
