// The inputs of one request to a task. Internal to core/processing.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/module/signature.h"

namespace torchd {

// The most texts or images in a request, and the most bytes in a text.
inline constexpr size_t kMaxItems = 2048;
inline constexpr size_t kMaxTextBytes = size_t{1} << 20U;

// The specs of a task's inputs and outputs.
ValueSpec ListSpec(const std::string& name, bool optional = false);
ValueSpec OptionSpec(std::string name, ValueType type);
ValueSpec TensorSpecOf(std::string name, DType dtype, Shape shape);

// Its methods may throw. REQUIRES: the request's inputs outlive it.
class Arguments {
 public:
  // Checks the inputs' names and types. A single value stands for a list of one.
  Arguments(const Signature& signature, const Values& inputs);

  bool Takes(std::string_view name) const { return FindSpec(specs_, name) != nullptr; }

  // Empty if the list was not given.
  std::span<const NamedValue* const> List(const std::string& name) const;

  template <typename T>
  std::optional<T> Get(const std::string& name) const {
    const auto found = given_.find(name);
    return found != given_.end() ? std::optional(std::get<T>(found->second[0]->value))
                                 : std::nullopt;
  }

  // The index of the option's value among `choices`, whatever its case.
  std::optional<size_t> Choice(const std::string& name,
                               const std::vector<std::string>& choices) const;
  // An option that must be at least 1.
  std::optional<int64_t> Count(const std::string& name) const;

 private:
  void Add(const NamedValue& input);

  const std::vector<ValueSpec>& specs_;
  std::map<std::string, std::vector<const NamedValue*>> given_;
};

}  // namespace torchd
