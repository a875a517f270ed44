#include "proto/datatypes.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "core/base/text.h"

namespace torchd {
namespace {

struct Datatype {
  std::string_view name;
  std::optional<DType> dtype;
};

// In the order of inference::DataType, after TYPE_INVALID.
constexpr std::array<Datatype, inference::DataType_MAX> kDatatypes = {{
    {"BOOL", DType::kBool},
    {"UINT8", DType::kU8},
    {"UINT16", DType::kU16},
    {"UINT32", DType::kU32},
    {"UINT64", DType::kU64},
    {"INT8", DType::kI8},
    {"INT16", DType::kI16},
    {"INT32", DType::kI32},
    {"INT64", DType::kI64},
    {"FP16", DType::kF16},
    {"FP32", DType::kF32},
    {"FP64", DType::kF64},
    {"BYTES", std::nullopt},
    {"BF16", DType::kBF16},
}};

}  // namespace

std::string_view DatatypeName(std::optional<DType> dtype) {
  const auto* found = std::ranges::find(kDatatypes, dtype, &Datatype::dtype);
  return found != kDatatypes.end() ? found->name : "";
}

absl::StatusOr<std::optional<DType>> ParseDatatype(std::string_view name) {
  const auto* found = std::ranges::find(kDatatypes, name, &Datatype::name);
  if (found != kDatatypes.end()) return found->dtype;
  std::vector<std::string> names;
  names.reserve(kDatatypes.size());
  for (const Datatype& known : kDatatypes) names.emplace_back(known.name);
  return InvalidArgument("there is no datatype ", Quote(name),
                         "; the datatypes are: ", QuoteList(names, names.size()));
}

inference::DataType ToDataType(std::string_view name) {
  const auto* found = std::ranges::find(kDatatypes, name, &Datatype::name);
  return found == kDatatypes.end()
             ? inference::TYPE_INVALID
             : static_cast<inference::DataType>(found - kDatatypes.begin() + 1);
}

absl::StatusOr<std::optional<DType>> FromDataType(inference::DataType type) {
  if (type == inference::TYPE_INVALID || !inference::DataType_IsValid(type))
    return InvalidArgument("it needs a data_type, such as TYPE_FP32");
  return kDatatypes[type - 1].dtype;
}

}  // namespace torchd
