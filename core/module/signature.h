// The names and types of a method's inputs and outputs.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/format/dtype.h"
#include "core/module/value.h"

namespace torchd {

// In the order of Value's alternatives.
enum class ValueType : uint8_t { kNone, kTensor, kInt, kFloat, kBool, kString, kAny };

struct ValueSpec {
  std::string name;  // '*' stands for a list index or a dict key
  ValueType type = ValueType::kTensor;
  bool optional = false;

  // The required dtype and shape, if known. -1 is any size.
  std::optional<DType> dtype;
  std::optional<Shape> shape;

  // A type that is known to work. It informs clients and error messages, and is not enforced.
  std::optional<TensorType> example;

  // The kind that an input must have or derive from, or that an output is given.
  std::string kind;

  // The shape that all examples have had, with -1 where they differed.
  std::optional<Shape> usual_shape;

  bool is_in_list = false;  // a '*' in `name` is a list index
  std::string
      call_path;  // for a package or a program: "ARGS[0]", "KWARGS[mask]" or "RESULT[logits]"
};

// Refuses inputs that the code was not made for, although each one fits its spec. Thread-safe.
using InputCheck = std::function<absl::Status(const Values&)>;

struct Signature {
  std::string method;
  std::vector<ValueSpec> inputs;
  std::vector<ValueSpec> outputs;
  std::string unsupported_reason;     // why the method cannot be called; empty if it can
  std::string mixes_rows_by;          // an operator that lets one row's answer depend on the others
  bool has_independent_rows = false;  // known from how the module is built
  InputCheck check;                   // may be null
  PlainValues example;  // a request that the module's file holds; empty if it has none
};

// In `pattern`, -1 is any size.
bool FitsShape(const Shape& shape, const Shape& pattern);

// The spec with exactly this name, or else the first whose pattern matches, or else null.
const ValueSpec* FindSpec(const std::vector<ValueSpec>& specs, std::string_view name);

// Like FindSpec, but if a pattern matches, first adds a copy of its spec named `name`.
ValueSpec* FindOrAddSpec(std::vector<ValueSpec>& specs, const std::string& name);

// Whether `wanted` has the output's name or that of a container which holds it, or is empty.
bool IsWanted(std::span<const std::string> wanted, std::string_view output);

// Names for a container's members. A method's result has the empty name, so its members are named
// "key" if it is a dict, and "output.0" if it is a list or a tuple.
std::string OrOutput(const std::string& name);
std::string ByKey(const std::string& name, std::string_view key);
std::string ByIndex(const std::string& name, size_t index);

// "forward(x: F32[-1,64]) -> (output: a tensor)"
std::string Describe(const Signature& signature);

// "F32[-1,64]", "a tensor", "an int"
std::string Describe(const ValueSpec& spec);

}  // namespace torchd
