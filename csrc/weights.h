// Checked views of a model's packed tensors.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/api.h"
#include "memory.h"
#include "spec.h"

namespace unspool {

struct Tensor {
  size_t offset, bytes;
  std::string format;  // A Format's name, or "vector" for floats padded to a multiple of kGroup.
};

// A matrix, with the name under which calibration reports its inputs.
struct Linear : Matrix {
  std::string name;
  int index;         // In a stack whose matrices have inputs of their own; otherwise 0.
  int input_groups;  // Of all the copies of its input that it and its rest read.
  std::shared_ptr<const Linear> rest_owner;
};

struct Norm {
  const float* gain;  // Either may be null.
  const float* bias;
  float epsilon;
  bool centred;  // Layer norm, or else RMS norm.
};

// Each method takes a tensor's spec. It throws std::invalid_argument unless the tensor has the size that is asked for
// and lies in the data, so the kernels can trust every size.
class Weights {
 public:
  Weights(const uint8_t* data, size_t size, const std::map<std::string, Tensor>& tensors);

  bool has(const Spec& tensor) const { return tensors_.count(tensor.text); }
  // Packing chooses it, and records it as the format of an empty tensor.
  CacheFormat cache_format() const;
  Linear matrix(const Spec& tensor, int rows, int columns) const { return stack(tensor, 1, rows, columns, true)[0]; }
  // One that is only multiplied by, and so may go on in another integer format, under its name and ".rest".
  Linear projection(const Spec& tensor, int rows, int columns) const {
    return projections(tensor, 1, rows, columns)[0];
  }
  // A stack of those, with the same input.
  std::vector<Linear> projections(const Spec& tensor, int count, int rows, int columns) const;
  // Matrices of one shape. With `same_input`, one quantised input serves them all.
  std::vector<Linear> stack(const Spec& tensor, int count, int rows, int columns, bool same_input) const;
  // `count` arrays, each padded to a multiple of kGroup.
  const float* vector(const Spec& tensor, int size, int count = 1) const { return floats(tensor.text, size, count); }
  const float* optional_vector(const Spec* tensor, int size) const { return tensor ? vector(*tensor, size) : nullptr; }
  Norm norm(const Spec& spec, int size) const;
  std::optional<Norm> optional_norm(const Spec* spec, int size) const;

 private:
  const uint8_t* bytes(const std::string& name, size_t expected) const;
  const float* floats(const std::string& name, int size, int count) const;

  const uint8_t* data_;
  size_t size_;
  const std::map<std::string, Tensor>& tensors_;
};

}  // namespace unspool
