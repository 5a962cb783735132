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
    matrices.push_back({matrix, name, same_input ? 0 : index, matrix.columns / kGroup, nullptr});
    if (biased) bias += padded(rows, kGroup);
    if (calibrated && !same_input) shift += matrix.columns, scale += matrix.columns;
  }
  return matrices;
}

std::vector<Linear> Weights::projections(const Spec& tensor, int count, int rows, int columns) const {
  std::vector<std::vector<Linear>> parts;
  int input_groups = 0, shared_input = -1;
  Spec part = tensor;
  for (int rows_left = rows; rows_left > 0; part.text += ".rest") {
    require(has(part), "weights without " + part.text);
    const Tensor& stored = tensors_.at(part.text);
    const Format format = format_named(stored.format);
    const bool is_last = !tensors_.count(part.text + ".rest");
    const size_t own_rows = is_last ? rows_left : stored.bytes / count / panel_bytes(format, columns) * kPanel;
    require(is_last || (own_rows > 0 && own_rows < size_t(rows_left)), "the size of " + part.text);
    require((is_last && parts.empty()) || quantised(format), "the formats of " + tensor.text);

    // GGUF's formats share one copy of the input. A rotated format has a shift and a scale, and so a copy, of its own.
    const bool shares = format >= Format::kQ4_0;
    const int input_group = shares && shared_input >= 0 ? shared_input : input_groups;
    if (shares) shared_input = input_group;
    if (input_group == input_groups) input_groups += count_of(columns, kGroup);
    for (Linear& matrix : parts.emplace_back(stack(part, count, static_cast<int>(own_rows), columns, true))) {
      matrix.own_panels = matrix.rows / kPanel;
      matrix.rows = rows_left;
      matrix.input_group = input_group;
    }
    rows_left -= static_cast<int>(own_rows);
  }
  for (int index = 0; index < count; ++index) {
    parts[0][index].input_groups = input_groups;
    for (size_t later = parts.size() - 1; later > 0; --later) {
      Linear& before = parts[later - 1][index];
      before.rest_owner = std::make_shared<Linear>(parts[later][index]);
      before.rest = before.rest_owner.get();
    }
  }
  return parts[0];
}

Norm Weights::norm(const Spec& spec, int size) const {
  return {optional_vector(spec.find("gain"), size), optional_vector(spec.find("bias"), size), spec.number("epsilon"),
          spec.flag("centred")};
}

std::optional<Norm> Weights::optional_norm(const Spec* spec, int size) const {
  return spec ? std::optional(norm(*spec, size)) : std::nullopt;
}

}  // namespace unspool
