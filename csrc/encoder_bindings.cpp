// The class unspool._native.Encoder. Everything that comes from Python is checked here.
#include "bindings.h"
#include "encoder.h"
#include "kernels/dispatch.h"

namespace unspool {
namespace {

using Ids = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using WritableRows = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
// The pages of a long input, where some rows start in it, its length, and whether only their keys are wanted.
using Part = std::optional<std::tuple<ByteBuffer, int, int, bool>>;

class CheckedEncoder {
 public:
  CheckedEncoder(nb::handle spec, ByteArray data, const TensorTable& table, const std::string& family,
                 const PoolHandle& pool, Observer* observer)
      : data_(data),
        encoder_(read_spec(spec), Weights(data.data(), data.size(), read_tensors(table))),
        kernels_(kernels_named(family)),
        pool_(pool.pool),
        observations_(observer ? &observer->observations : nullptr) {}

  size_t page_bytes(int tokens) const {
    check(tokens >= 0 && size_t(tokens) <= kMostRows, "too many tokens");
    return encoder_.page_bytes(tokens);
  }

  void add_rows(size_t table, Ids given, WritableRows rows) {
    check(table < encoder_.tables.size(), "the encoder has no such table");
    const int count = count_rows(rows, encoder_.width);
    check(given.size() == size_t(count), "there must be an id for each row");
    const std::vector<int32_t> ids(given.data(), given.data() + count);
    for (const int id : ids) check(id >= 0 && id < encoder_.tables[table].rows, "an id is outside the encoder's table");
    with_pass([&](Pass& pass) { encoder_.add_rows(pass, encoder_.tables[table], ids.data(), count, rows.data()); });
  }

  nb::object project(size_t index, FloatRows rows) {
    check(index < encoder_.projections.size(), "the encoder has no such projection");
    const Encoder::Projection& projection = encoder_.projections[index];
    const int count = count_rows(rows, projection.inputs);
    const Results results(size_t(count) * projection.outputs);
    with_pass([&](Pass& pass) { encoder_.project(pass, projection, rows.data(), count, results.data()); });
    return results.view(results.data(), count, projection.outputs);
  }

  void run(WritableRows rows, const std::vector<int>& lengths, int first, int end, std::optional<FloatRows> angles,
           const Part& part) {
    const int count = count_rows(rows, encoder_.width);
    check(first >= 0 && first < end && size_t(end) <= encoder_.layers.size(), "the encoder has no such layers");
    int64_t total = 0;
    for (const int length : lengths) check(length > 0, "an input must have a token"), total += length;
    check(total == count, "the lengths must add up to the count of rows");
    EncoderBatch batch{rows.data(), lengths};
    if (encoder_.angle_count) {
      check(angles && count_rows(*angles, encoder_.angle_count) == count, "there must be angles for each row");
      batch.angles = angles->data();
    }
    if (part) {
      const auto& [pages, start, whole, only_keys] = *part;
      const bool fits = pages.size() == page_bytes(whole) && reinterpret_cast<uintptr_t>(pages.data()) % 4 == 0;
      check(fits && start >= 0 && start <= whole - count && lengths.size() == 1, "the part does not fit its pages");
      batch.pages = pages.data();
      batch.start = start;
      batch.whole = whole;
      batch.only_keys = only_keys;
    }
    with_pass([&](Pass& pass) { encoder_.run(pass, batch, first, end); });
  }

  void shutdown() {
    {
      std::lock_guard lock(guard_.mutex());
      pool_.reset();
      workspace_ = {};
    }
    data_ = {};
  }

 private:
  template <class Rows>
  static int count_rows(const Rows& rows, int width) {
    if (rows.shape(1) != size_t(width) || rows.shape(0) < 1 || rows.shape(0) > kMostRows) {
      throw std::invalid_argument("the encoder needs an array [rows, " + std::to_string(width) + "]");
    }
    return static_cast<int>(rows.shape(0));
  }

  template <class Work>
  void with_pass(const Work& work) {
    released([&] {
      std::lock_guard lock(guard_.mutex());
      check(pool_ != nullptr, "the model has been shut down");
      pool_->use([&](Pool& pool) {
        Pass pass(kernels_, pool, workspace_, observations_);
        work(pass);
      });
    });
  }

  ByteArray data_;
  const Encoder encoder_;
  const Kernels& kernels_;
  Cache guard_{CacheLayout{}};  // Only for its mutex, which makes a process fork between calls.
  std::shared_ptr<SharedPool> pool_;
  Observations* const observations_;
  Workspace workspace_;
};

}  // namespace

void bind_encoder(nb::module_& module) {
  nb::class_<CheckedEncoder>(module, "Encoder")
      .def(nb::init<nb::handle, ByteArray, const TensorTable&, const std::string&, const PoolHandle&, Observer*>(),
           "spec"_a, "data"_a, "tensors"_a, "instruction_set"_a, "pool"_a, "observer"_a.none() = nb::none(),
           nb::keep_alive<1, 7>())
      .def("page_bytes", &CheckedEncoder::page_bytes, "tokens"_a)
      .def("add_rows", &CheckedEncoder::add_rows, "table"_a, "ids"_a, "rows"_a.noconvert())
      .def("project", &CheckedEncoder::project, "projection"_a, "rows"_a)
      .def("run", &CheckedEncoder::run, "rows"_a.noconvert(), "lengths"_a, "first"_a, "end"_a,
           "angles"_a.none() = nb::none(), "part"_a.none() = nb::none())
      .def("shutdown", &CheckedEncoder::shutdown);
}

}  // namespace unspool
