// Where LibTorch's exceptions become statuses.
#pragma once

#include <exception>
#include <type_traits>

#include "absl/status/status.h"

namespace torchd {

// The cause alone, without C++ or TorchScript backtraces. Running out of memory is
// RESOURCE_EXHAUSTED; anything else is INVALID_ARGUMENT.
absl::Status StatusFromException(const std::exception& error);

// Calls `function`, which returns a Status or a StatusOr.
template <typename Function>
std::invoke_result_t<Function> CatchErrors(const Function& function) {
  try {
    return function();
  } catch (const std::exception& error) {
    return StatusFromException(error);
  } catch (...) {
    return absl::InternalError("an exception that is no std::exception was thrown");
  }
}

}  // namespace torchd
