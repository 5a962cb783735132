// Checks a shape and finds its tensors. After this, the kernels can trust every size.
#include "weights.h"

#include <stdexcept>

#include "pack.h"

namespace unspool {
namespace {

void require(bool condition, const std::string& what) {
  if (!condition) throw std::invalid_argument("the native back end cannot use " + what);
}

void check(const Shape& shape) {
  const auto within = [](int64_t value, int64_t most) { return value >= 1 && value <= most; };
  require(within(shape.vocab, 1 << 24), "this vocabulary size");
  require(within(shape.width, 1 << 20) && within(shape.inner, 1 << 20), "this width");
  require(within(shape.context, 1 << 30), "this context length");
  require(within(shape.heads, kMostHeads) && within(shape.kv_heads, shape.heads) && shape.heads % shape.kv_heads == 0,
          "these head counts");
  require(within(shape.head_size, 1 << 10), "this head size");
  require(within(shape.windows.size(), 1 << 12) && shape.query_scales.size() == shape.windows.size(), "these layers");
  for (int window : shape.windows) require(window >= 0, "a negative window");
  require(shape.frequencies.empty() || shape.frequencies.size() * 2 == size_t(shape.head_size), "these frequencies");
}

struct Finder {
  const uint8_t* data;
  size_t size;
  const std::map<std::string, Tensor>& tensors;

  const uint8_t* bytes(const std::string& name, size_t expected) const {
    require(tensors.count(name), "weights without " + name);
    const Tensor& tensor = tensors.at(name);
    require(
        tensor.bytes == expected && tensor.offset % 4 == 0 && tensor.offset <= size && expected <= size - tensor.offset,
        "the size or place of " + name);
    return data + tensor.offset;
  }

  const float* vector(const std::string& name, int length, bool needed = false) const {
    if (!needed && !tensors.count(name)) return nullptr;
    return reinterpret_cast<const float*>(bytes(name, padded(length, kGroup) * sizeof(float)));
  }

  Norm norm(const std::string& name, int length, bool needed = true) const {
    return {vector(name, length, needed), vector(name + ".bias", length)};
  }

  Matrix matrix(const std::string& name, int rows, int columns) const {
    require(tensors.count(name), "weights without " + name);
    const Format format = format_named(tensors.at(name).format);
    const float* scale = vector(name + ".scale", columns);
    return {format,
            rows,
            padded(columns, kGroup),
            panel_bytes(format, columns),
            bytes(name, packed_bytes(format, rows, columns)),
            vector(name + ".bias", rows),
            vector(name + ".shift", columns, scale != nullptr),
            scale};
  }
};

}  // namespace

Activation activation_named(const std::string& name) {
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "gelu") return Activation::kGelu;
  require(name == "relu", "the activation " + name);
  return Activation::kRelu;
}

Weights::Weights(Shape given, const uint8_t* data, size_t size, const std::map<std::string, Tensor>& tensors)
    : shape(std::move(given)) {
  check(shape);
  require(reinterpret_cast<uintptr_t>(data) % 4 == 0, "unaligned weights");
  const Finder find{data, size, tensors};
  head = find.matrix("head", shape.vocab, shape.width);
  embedding = tensors.count("embedding") ? find.matrix("embedding", shape.vocab, shape.width) : head;
  if (shape.frequencies.empty()) positions = find.matrix("positions", shape.context, shape.width);
  final_norm = find.norm("final_norm", shape.width);
  for (int index = 0; index < shape.layers(); ++index) {
    const std::string prefix = std::to_string(index) + ".";
    layers.push_back({
        find.norm(prefix + "attention_norm", shape.width),
        find.norm(prefix + "query_norm", shape.head_size, false),
        find.norm(prefix + "key_norm", shape.head_size, false),
        find.norm(prefix + "feed_norm", shape.width),
        find.matrix(prefix + "qkv", (shape.heads + 2 * shape.kv_heads) * shape.head_width(), shape.width),
        find.matrix(prefix + "out", shape.width, shape.heads * shape.head_size),
        find.matrix(prefix + "up", padded(shape.inner, kGroup) * (shape.gated ? 2 : 1), shape.width),
        find.matrix(prefix + "down", shape.width, shape.inner),
    });
  }
}

}  // namespace unspool
