// What the files of the module unspool._native share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <optional>
#include <stdexcept>

#include "pack/pack.h"
#include "pass.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace unspool {

using ByteArray = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ByteBuffer = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ByteRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using FloatRows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using TensorTable = std::map<std::string, std::tuple<size_t, size_t, std::string>>;

constexpr size_t kMostRows = size_t{1} << 24;

inline void check(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Runs `work` without the GIL.
template <class Work>
void released(const Work& work) {
  // At exit, Python ends a daemon thread that asks for the GIL by unwinding it. Our frames hold Python objects and
  // nanobind's may not be unwound, so such a thread waits for the process to end instead.
  struct Park {
    bool armed = true;
    ~Park() {
      while (armed) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  };
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  {
    Park park;
    PyEval_RestoreThread(state);
    park.armed = false;
  }
  if (error) std::rethrow_exception(error);
}

// Fresh memory for results, which lives as long as any NumPy array over it.
class Results {
 public:
  explicit Results(size_t floats) {
    std::unique_ptr<float[]> memory(new float[floats + 16]);
    owner_ = nb::capsule(memory.get(), [](void* p) noexcept { delete[] static_cast<float*>(p); });
    data_ = reinterpret_cast<float*>(padded(reinterpret_cast<uintptr_t>(memory.release()), 64));
  }
  float* data() const { return data_; }
  nb::object view(const float* first, size_t rows, size_t columns) const {
    return nb::ndarray<nb::numpy, float>(const_cast<float*>(first), {rows, columns}, owner_).cast();
  }

 private:
  nb::capsule owner_;
  float* data_;
};

inline Spec read_spec(nb::handle source, int depth = 0) {
  check(depth < 32, "the model's description is nested too deeply");
  Spec spec;
  if (nb::isinstance<nb::dict>(source)) {
    for (auto [key, value] : nb::borrow<nb::dict>(source)) {
      spec.keys.push_back(nb::cast<std::string>(key));
      spec.items.push_back(read_spec(value, depth + 1));
    }
  } else if (nb::isinstance<nb::list>(source)) {
    for (nb::handle item : source) spec.items.push_back(read_spec(item, depth + 1));
  } else if (!nb::try_cast(source, spec.text)) {
    check(nb::try_cast(source, spec.value), "a model's description holds only records, lists, texts and numbers");
  }
  return spec;
}

// Its threads end when Python and every model have let go of it.
struct PoolHandle {
  explicit PoolHandle(int threads) {
    check(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024");
    pool = std::make_shared<SharedPool>(threads);
  }
  std::shared_ptr<SharedPool> pool;
};

// What calibration has seen. Only one thread may use it.
struct Observer {
  // `blocks` names the matrices whose inputs' covariance is wanted, with the size of its blocks.
  explicit Observer(const std::map<std::string, int>& blocks) {
    for (const auto& [name, block] : blocks) {
      check(block > 0 && block <= kMostWidth && block % kGroup == 0, "a block must be whole groups");
      observations[{name, 0}].block = block;
    }
  }

  // The weight of the tokens; and their sums and sums of squares, [2][columns].
  nb::object moments(const std::string& name, int index) const {
    const auto found = observations.find({name, index});
    if (found == observations.end() || found->second.sums.empty()) return nb::none();
    const Moments& moments = found->second;
    const size_t columns = moments.sums.size();
    const Results sums(4 * columns);
    std::memcpy(sums.data(), moments.sums.data(), columns * sizeof(double));
    std::memcpy(sums.data() + 2 * columns, moments.squares.data(), columns * sizeof(double));
    return nb::make_tuple(moments.weight, sums.view(sums.data(), 2, 2 * columns).attr("view")("float64"));
  }

  // Null unless the covariance was gathered. It is freed here.
  std::unique_ptr<Feedback> take_feedback(const std::string& name, FloatRows scale) {
    Moments& moments = observations[{name, 0}];
    if (moments.products.empty()) return nullptr;
    check(scale.size() == moments.sums.size(), "there must be a scale for each column");
    std::unique_ptr<Feedback> feedback;
    released([&] { feedback = std::make_unique<Feedback>(moments, scale.data()); });
    moments.products = std::vector<float>();
    return feedback;
  }

  Observations observations;
};

inline std::map<std::string, Tensor> read_tensors(const TensorTable& table) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, entry] : table) tensors[name] = {std::get<0>(entry), std::get<1>(entry), std::get<2>(entry)};
  return tensors;
}

void bind_encoder(nb::module_& module);

}  // namespace unspool
