// Finds the layers whose weight other code uses too. Internal to core/module/script.
#pragma once

#include <ATen/core/function.h>

#include <set>
#include <string>

namespace torchd {

// Adds the names of the `weight` attributes whose values `method`, a method of the root module,
// reads anywhere but inside a call of the child that has them. May throw.
void AddStrayWeights(torch::jit::Function& method, std::set<std::string>& names);

}  // namespace torchd
