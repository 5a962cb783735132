// Runs packed models without Python, so that it can be cross-compiled and emulated, and compares their logits with
// those that the host computed. export_cases.py writes the files.
//
// Usage: self_test EXPECTED_FASTEST_SET CASE...
#include <cstdio>
#include <fstream>

#include "encoder.h"
#include "kernels/dispatch.h"
#include "network.h"

using namespace unspool;

namespace {

int failures = 0;

void expect(bool condition, const std::string& what) {
  if (!condition) std::printf("FAILED: %s\n", what.c_str()), ++failures;
}

template <class T>
std::vector<T> read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  std::vector<T> values(file.tellg() / sizeof(T));
  file.seekg(0).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

Spec read_spec(std::istream& words) {
  Spec spec;
  std::string kind;
  words >> kind;
  if (kind == "text") return words >> spec.text, spec;
  words >> spec.value;
  for (int i = 0; kind != "number" && i < spec.value; ++i) {
    if (kind == "record") words >> spec.keys.emplace_back();
    spec.items.push_back(read_spec(words));
  }
  return spec;
}

// Feeds runs of 1, 1 + growth, 1 + 2 * growth and so on, each ending in a draft.
std::vector<float> run(const Network& network, const Kernels& kernels, int tokens, int threads, int growth) {
  Pool pool(threads);
  Workspace workspace;
  Pass pass(kernels, pool, workspace);
  Sequence sequence(std::make_shared<Cache>(network.cache_layout()));
  std::vector<float> hidden(tokens * network.width), logits(tokens * network.vocab);
  for (int size = 1, done = 0; done < tokens; done += size, size += growth) {
    size = std::min(size, tokens - done);
    std::vector<int> ids;
    for (int i = done; i < done + size; ++i) ids.push_back(i * i % network.vocab);
    network.forward(pass, {{&sequence, ids, 1, size, 0}}, hidden.data());
    network.head.run(pass, hidden.data(), size, &logits[done * network.vocab], {});
  }
  return logits;
}

std::vector<float> pattern(size_t size) {
  std::vector<float> values(size);
  for (size_t i = 0; i < size; ++i) values[i] = (static_cast<float>(i * i % 19) - 9) / 8;
  return values;
}

// The outputs of the layers for two inputs, and then those of each projection.
std::vector<float> encode(const Encoder& encoder, const Kernels& kernels) {
  constexpr int kRows = 275;
  Pool pool(2);
  Workspace workspace;
  Pass pass(kernels, pool, workspace);
  std::vector<float> outputs = pattern(kRows * encoder.width), angles = pattern(kRows * encoder.angle_count);
  std::vector<int32_t> ids(kRows);
  for (int i = 0; i < kRows; ++i) ids[i] = i % encoder.tables[0].rows;
  encoder.add_rows(pass, encoder.tables[0], ids.data(), kRows, outputs.data());
  encoder.run(pass, {outputs.data(), {5, kRows - 5}, angles.data()}, 0, static_cast<int>(encoder.layers.size()));
  for (const Encoder::Projection& projection : encoder.projections) {
    outputs.resize(outputs.size() + 3 * projection.outputs);
    encoder.project(pass, projection, pattern(3 * projection.inputs).data(), 3,
                    &*(outputs.end() - 3 * projection.outputs));
  }
  return outputs;
}

void check(const std::string& path, const Family& family) {
  std::ifstream words(path + ".txt");
  const Spec spec = read_spec(words), table = read_spec(words);
  std::map<std::string, Tensor> tensors;
  for (size_t i = 0; i < table.keys.size(); ++i) {
    const std::vector<Spec>& entry = table.items[i].items;
    tensors[table.keys[i]] = {size_t(entry[0].value), size_t(entry[1].value), entry[2].text};
  }
  const auto data = read_file<uint8_t>(path + ".weights");
  const Weights weights(data.data(), data.size(), tensors);
  const auto expected = read_file<float>(path + (family.name == "portable" ? ".portable" : ".tuned"));
  const std::string claim = path + " gives the host's bits on " + family.name;
  if (spec["class"].text == "Encoder")
    return expect(encode(Encoder(spec, weights), *family.kernels) == expected, claim);
  const Network network(spec, weights);
  const int tokens = static_cast<int>(expected.size()) / network.vocab;
  expect(tokens > 0 && run(network, *family.kernels, tokens, 2, 3) == expected, claim);
}

}  // namespace

int main(int count, char** arguments) {
  const Family& fastest = usable_families()[0];
  expect(count > 2 && fastest.name == arguments[1], "the fastest set is " + fastest.name);
  for (int i = 2; i < count; ++i) check(arguments[i], fastest);
  return failures != 0;
}
