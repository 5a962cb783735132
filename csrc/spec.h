// A model's description as plain data: the dataclasses of backends/native/model.py, with a tensor's name for each
// tensor.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace unspool {

inline void require(bool condition, const std::string& what) {
  if (!condition) throw std::invalid_argument("the native back end cannot use " + what);
}

// A number, a text, a list, or a record, which is a list with keys. A field that is None is left out.
struct Spec {
  double value = 0;
  std::string text;
  std::vector<std::string> keys;
  std::vector<Spec> items;

  const Spec* find(const std::string& key) const {
    for (size_t i = 0; i < keys.size(); ++i) {
      if (keys[i] == key) return &items[i];
    }
    return nullptr;
  }

  const Spec& operator[](const std::string& key) const {
    const Spec* field = find(key);
    require(field, "a model without " + key);
    return *field;
  }

  int count(const std::string& key, int most, int least = 1) const {
    const double given = (*this)[key].value;
    require(given >= least && given <= most, "this value of " + key);
    return static_cast<int>(given);
  }

  float number(const std::string& key) const { return static_cast<float>((*this)[key].value); }
  bool flag(const std::string& key) const { return (*this)[key].value != 0; }
};

// Within these, no product of two sizes overflows an int where one is used.
constexpr int kMostWidth = 1 << 20, kMostHeads = 1024, kMostPositions = 1 << 30;

}  // namespace unspool
