// Converts LibTorch's exceptions to statuses.
#pragma once

#include <exception>
#include <stdexcept>
#include <string_view>
#include <type_traits>

#include "core/base/status.h"

namespace torchd {

// Marks an error whose message says which input is wrong, and why.
inline constexpr StatusTag kNamesInput("torchd/names-input");

// "input '`name`' `problem`", with kNamesInput.
absl::Status BadInput(std::string_view name, std::string_view problem);

// For code that must throw such an error. StatusFromException adds kNamesInput.
struct BadInputError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Keeps the cause, and drops C++ and TorchScript backtraces. Running out of memory is
// RESOURCE_EXHAUSTED; anything else is INVALID_ARGUMENT.
absl::Status StatusFromException(const std::exception& error);

// Calls `function`, which returns a Status or a StatusOr, and returns any exception as a status.
template <typename Function>
std::invoke_result_t<Function> CatchErrors(const Function& function) {
  try {
    return function();
  } catch (const std::exception& error) {
    return StatusFromException(error);
  } catch (...) {
    return Internal("an exception that is no std::exception was thrown");
  }
}

}  // namespace torchd
