// The module unspool._choose. Every size is checked here.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include "choose.h"
#include "predictions.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace unspool::choose;

namespace {

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

int checked_size(size_t size) {
  if (size > (size_t{1} << 30)) throw nb::value_error("the row is too long");
  return static_cast<int>(size);
}

Row as_row(const Vector<const float>& values) { return {values.data(), checked_size(values.size())}; }

}  // namespace

NB_MODULE(_choose, module) {
  module.def("draw", [](Vector<const float> values, double temperature, int64_t top_k, double top_p, double min_p,
                        uint64_t key) { return draw(as_row(values), {temperature, top_k, top_p, min_p}, key); });
  module.def("top", [](Vector<const float> values, int64_t count) {
    nb::list columns, best;
    for (const Entry entry : top(as_row(values), count)) {
      columns.append(entry.column);
      best.append(entry.value);
    }
    return nb::make_tuple(columns, best);
  });
  module.def("log_normaliser", [](Vector<const float> values) { return log_normaliser(as_row(values)); });
  module.def(
      "keep",
      [](Vector<float> values, Vector<const uint32_t> bits) {
        if (bits.size() < (values.size() + 31) / 32) throw nb::value_error("there must be one bit a column");
        keep(values.data(), checked_size(values.size()), bits.data());
      },
      "row"_a.noconvert(), "bits"_a);
  nb::set_leak_warnings(false);  // An engine may well be open when the interpreter exits.
  nb::class_<Predictions>(module, "Predictions")
      .def(nb::init<size_t>())
      .def("learn_row", [](Predictions& self, const std::vector<int>& context, Vector<const float> values,
                           bool guessed) { self.learn_row(context, as_row(values), guessed); })
      .def("learn_text", &Predictions::learn_text)
      .def("predict", &Predictions::predict);
}
