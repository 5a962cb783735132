// Finds tensors by name, and checks their sizes.
#include "weights.h"

#include "pack/panel.h"

namespace unspool {

Weights::Weights(const uint8_t* data, size_t size, const std::map<std::string, Tensor>& tensors)
    : data_(data), size_(size), tensors_(tensors) {
  require(reinterpret_cast<uintptr_t>(data) % 4 == 0, "unaligned weights");
}

const uint8_t* Weights::bytes(const std::string& name, size_t expected) const {
  require(tensors_.count(name), "weights without " + name);
  const Tensor& tensor = tensors_.at(name);
  const bool inside = tensor.offset <= size_ && expected <= size_ - tensor.offset;
  require(tensor.bytes == expected && tensor.offset % 4 == 0 && inside, "the size or place of " + name);
  return data_ + tensor.offset;
}

CacheFormat Weights::cache_format() const {
  require(tensors_.count("cache"), "weights without the cache's format");
  const std::string& name = tensors_.at("cache").format;
  require(name == "float32" || name == "float16" || name == "int8", "a cache of " + name);
  return name == "int8" ? CacheFormat::kInt8 : name == "float16" ? CacheFormat::kFloat16 : CacheFormat::kFloat32;
}

const float* Weights::floats(const std::string& name, int size, int count) const {
  return reinterpret_cast<const float*>(bytes(name, size_t(count) * padded(size, kGroup) * sizeof(float)));
}

std::vector<Linear> Weights::stack(const Spec& tensor, int count, int rows, int columns, bool same_input) const {
  const std::string& name = tensor.text;
  require(has(tensor), "weights without " + name);
  const Format format = format_named(tensors_.at(name).format);
  const size_t matrix_bytes = packed_bytes(format, rows, columns);
  const uint8_t* data = bytes(name, count * matrix_bytes);
  const bool biased = tensors_.count(name + ".bias"), calibrated = tensors_.count(name + ".scale");
  const float* bias = biased ? floats(name + ".bias", rows, count) : nullptr;
  const float* shift = calibrated ? floats(name + ".shift", columns, same_input ? 1 : count) : nullptr;
  const float* scale = calibrated ? floats(name + ".scale", columns, same_input ? 1 : count) : nullptr;

  std::vector<Linear> matrices;
  for (int index = 0; index < count; ++index, data += matrix_bytes) {
    const Matrix matrix{format, rows, padded(columns, kGroup), panel_bytes(format, columns), data, bias, shift, scale};
    matrices.push_back({matrix, name, same_input ? 0 : index, nullptr});
    if (biased) bias += padded(rows, kGroup);
    if (calibrated && !same_input) shift += matrix.columns, scale += matrix.columns;
  }
  return matrices;
}

Linear Weights::projection(const Spec& tensor, int rows, int columns) const {
  const Spec rest{0, tensor.text + ".rest", {}, {}};
  if (!has(rest) || !has(tensor)) return matrix(tensor, rows, columns);
  const Tensor& first = tensors_.at(tensor.text);
  const size_t panels = first.bytes / panel_bytes(format_named(first.format), columns);
  require(panels * kPanel < size_t(rows), "the size of " + tensor.text);
  Linear whole = matrix(tensor, static_cast<int>(panels) * kPanel, columns);
  whole.rest_owner = std::make_shared<Linear>(projection(rest, rows - whole.rows, columns));
  whole.rest = whole.rest_owner.get();
  whole.own_panels = static_cast<int>(panels);
  whole.rows = rows;
  require(whole.format >= Format::kQ4_0 && whole.rest->format >= Format::kQ4_0, "the formats of " + tensor.text);
  return whole;
}

Norm Weights::norm(const Spec& spec, int size) const {
  return {optional_vector(spec.find("gain"), size), optional_vector(spec.find("bias"), size), spec.number("epsilon"),
          spec.flag("centred")};
}

std::optional<Norm> Weights::optional_norm(const Spec* spec, int size) const {
  return spec ? std::optional(norm(*spec, size)) : std::nullopt;
}

}  // namespace unspool
