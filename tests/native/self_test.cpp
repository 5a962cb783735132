// Checks every instruction set that this CPU runs, without Python, so that it can be cross-compiled and emulated.
//
// Usage: self_test EXPECTED_FASTEST_SET
#include <cmath>
#include <cstdio>
#include <random>

#include "kernels/dispatch.h"
#include "pack.h"
#include "transformer.h"

using namespace unspool;

namespace {

// The tuned x86 sets, which the Python tests compare with transformers, give logits with this digest. After a change
// to the arithmetic, take the new one from a run on x86.
constexpr uint64_t kTunedDigest = 0x2d441e1c13b04631;
constexpr int kTokens = 270;

int failures = 0;

void expect(bool condition, const std::string& what) {
  if (!condition) std::printf("FAILED: %s\n", what.c_str()), ++failures;
}

struct Checkpoint {
  Shape shape;
  std::vector<uint8_t> data;
  std::map<std::string, Tensor> tensors;
  std::mt19937 generator;

  Checkpoint(const Shape& given, const std::string& format) : shape(given) {
    matrix("head", format, shape.vocab, shape.width);
    matrix("positions", "float32", shape.context, shape.width);
    vector("final_norm", shape.width, 1);
    for (const std::string layer : {"0.", "1."}) {
      for (const char* norm : {"attention_norm", "feed_norm"}) vector(layer + norm, shape.width, 1);
      matrix(layer + "qkv", format, (shape.heads + 2 * shape.kv_heads) * shape.head_size, shape.width);
      matrix(layer + "out", format, shape.width, shape.heads * shape.head_size);
      matrix(layer + "up", format, shape.inner * (shape.gated ? 2 : 1), shape.width);
      matrix(layer + "down", format, shape.width, shape.inner);
      vector(layer + "down.bias", shape.width, 0);
    }
  }

  std::vector<float> random(size_t size, float centre) {
    std::vector<float> values(size);
    for (float& value : values) value = centre + static_cast<float>(static_cast<int>(generator() % 255) - 127) / 1024;
    return values;
  }

  uint8_t* add(const std::string& name, const std::string& format, size_t bytes) {
    tensors[name] = {data.size(), bytes, format};
    data.resize(data.size() + bytes);
    return &data[data.size() - bytes];
  }

  void vector(const std::string& name, int size, float centre) {
    std::memcpy(add(name, "vector", padded(size, kGroup) * 4), random(size, centre).data(), size * 4);
  }

  void matrix(const std::string& name, const std::string& format, int rows, int columns) {
    pack(format_named(format), random(rows * columns, 0).data(), rows, columns,
         add(name, format, packed_bytes(format_named(format), rows, columns)));
  }

  // Feeds runs of 1, 1 + growth, 1 + 2 * growth and so on.
  std::vector<float> logits(const Kernels& kernels, int threads, int growth) const {
    Transformer transformer(Weights(shape, data.data(), data.size(), tensors), kernels, threads);
    Sequence sequence(std::make_shared<Pages>(transformer.page_bytes()));
    std::vector<float> hidden(kTokens * shape.width), result(kTokens * shape.vocab);
    for (int size = 1, done = 0; done < kTokens; done += size, size += growth) {
      size = std::min(size, kTokens - done);
      std::vector<int> tokens;
      for (int i = done; i < done + size; ++i) tokens.push_back(i * i % shape.vocab);
      transformer.forward({{&sequence, tokens, size, 0}}, hidden.data());
      transformer.head(hidden.data(), size, &result[done * shape.vocab], {});
    }
    return result;
  }
};

double distance(const std::vector<float>& values, const std::vector<float>& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < values.size(); ++i)
    error += std::pow(values[i] - expected[i], 2), size += std::pow(expected[i], 2);
  return std::sqrt(error / size);
}

}  // namespace

int main(int count, char** arguments) {
  expect(count == 2 && usable_families()[0].name == arguments[1], "the fastest set is " + usable_families()[0].name);
  std::vector<float> frequencies;
  for (int i = 0; i < 24; ++i) frequencies.push_back(1.0f / static_cast<float>(1 + i * i));
  const Shape shapes[] = {
      {37, 72, 64, 2, 1, 48, kTokens, true, false, Activation::kSilu, 1e-5f, {0, 21}, {0.5f, 0.5f}, frequencies, 1},
      {37, 40, 128, 1, 1, 16, kTokens, false, true, Activation::kGeluTanh, 1e-5f, {0, 0}, {1, 1}, {}, 1},
  };
  const std::pair<std::string, double> formats[] = {
      {"float32", 1e-5}, {"bfloat16", 1e-5}, {"int8", 0.04}, {"int4", 0.3}};
  std::map<std::string, uint64_t> digests;
  for (const Shape& shape : shapes) {
    const std::vector<float> exact = Checkpoint(shape, "float32").logits(kernels_named("portable"), 1, kTokens);
    for (const auto& [format, tolerance] : formats) {
      const Checkpoint checkpoint(shape, format);
      for (const auto& [name, kernels] : usable_families()) {
        const std::vector<float> logits = checkpoint.logits(*kernels, 1, kTokens);
        expect(distance(logits, exact) < tolerance, name + " " + format + " is close to portable float32");
        expect(checkpoint.logits(*kernels, 2, 1) == logits, name + " " + format + " is the same in any chunks");
        digests[name] =
            digests[name] * 31 + checksum(reinterpret_cast<const uint8_t*>(logits.data()), logits.size() * 4);
      }
    }
  }
  for (const auto& [name, digest] : digests) {
    std::printf("%s: digest 0x%016llx\n", name.c_str(), static_cast<unsigned long long>(digest));
    expect(name == "portable" || digest == kTunedDigest, name + " agrees bit for bit with the tuned x86 sets");
  }
  return failures != 0;
}
