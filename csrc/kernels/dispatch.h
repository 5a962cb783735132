// Which kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/api.h"

namespace unspool {

struct Family {
  std::string name;
  const Kernels* kernels;
};

// The fastest comes first, and "portable" last.
const std::vector<Family>& usable_families();
const Kernels& kernels_named(const std::string& name);

}  // namespace unspool
