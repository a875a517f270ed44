// The values in a program's JSON, as PyTorch's export schema 8 writes them. Internal to
// core/module/program. Everything here throws if the JSON has another form.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "ATen/core/ivalue.h"
#include "c10/core/Device.h"
#include "nlohmann/json.hpp"

#include "core/format/dtype.h"

namespace torchd::schema {

using Json = nlohmann::json;

// The schema writes a union as an object with one member, such as {"as_int": 3}.
struct Tagged {
  explicit Tagged(const Json& json);

  const std::string& tag;
  const Json& value;
};

// Throws an error that says that torchd cannot run a program that has `what`.
[[noreturn]] void Refuse(std::string_view what);

// Unlike iterating over `json` itself, this refuses what is not a list.
inline const Json::array_t& ListIn(const Json& json) {
  return json.get_ref<const Json::array_t&>();
}
inline const std::string& TextIn(const Json& json) { return json.get_ref<const std::string&>(); }
int64_t IntegerIn(const Json& json);

at::ScalarType ScalarTypeIn(const Json& code);
DType DTypeIn(const Json& code);
c10::Device DeviceIn(const Json& device);

// A list of sizes or strides. One that varies is -1, or with `as_in_example` has its example's
// value.
Shape SizesIn(const Json& sizes, bool as_in_example);

// The name of the value that an argument refers to; null if it is a constant or a list.
const std::string* NameIn(const Json& argument);

// Nullopt if the argument is a name or a list. Dtypes, layouts and memory formats are ints, as in
// TorchScript.
std::optional<c10::IValue> ConstantIn(const Json& argument);

}  // namespace torchd::schema
