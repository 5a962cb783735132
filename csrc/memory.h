// Aligned arrays, and the arithmetic of padding.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <new>

namespace unspool {

template <class T>
constexpr T count_of(T size, int unit) {
  return (size + unit - 1) / unit;
}

template <class T>
constexpr T padded(T size, int unit) {
  return count_of(size, unit) * unit;
}

// An array that starts on a cache line. It starts as zeros, which its users rely on for padding.
template <class T>
class Buffer {
 public:
  // Growing loses the contents.
  T* reserve(size_t size) {
    if (size > size_) {
      data_.reset(static_cast<T*>(::operator new(size * sizeof(T), kAlignment)));
      std::memset(data_.get(), 0, size * sizeof(T));
      size_ = size;
    }
    return data_.get();
  }
  T* get() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
  size_t size_ = 0;
};

// A Buffer of rows.
template <class T>
class Table {
 public:
  explicit Table(size_t stride = 0) : stride_(stride) {}
  void reserve(size_t rows) { buffer_.reserve(rows * stride_); }
  T* operator[](size_t row) const { return buffer_.get() + row * stride_; }
  size_t stride() const { return stride_; }

 private:
  Buffer<T> buffer_;
  size_t stride_;
};

}  // namespace unspool
