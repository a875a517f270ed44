// A torch::nn::Module behind the Module interface, to show that nothing above it assumes
// TorchScript.
#pragma once

#include <string_view>

#include "core/module/module.h"

namespace torchd::test {

// forward(x) = (x * scale + calls) * tied_scale, where `calls` is a buffer that counts the runs so
// far in which x had a negative element, and `tied_scale` is `scale`. Its own scale is [1, 1].
absl::StatusOr<LoadedModule> LoadEagerModule(std::string_view kind, const ByteSource& file);

// Where a run keeps a tensor as large as x, if x has an element above 100.
at::Tensor& Leaked();

}  // namespace torchd::test
