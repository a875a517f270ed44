#include "core/format/r_layout.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

#include "core/base/json.h"
#include "core/base/text.h"

namespace torchd {
namespace {

using Json = nlohmann::json;

constexpr const char* kUnnamed = "...unnamed...";
constexpr int kRVersion = 3;

absl::Status BadRKey(const auto&... problem) {
  return InvalidArgument("R's metadata key ", kRKey, " ", problem...);
}

absl::StatusOr<Json> ReadKey(const Metadata& metadata) {
  Json json = ParseJson(metadata.at(kRKey)).value_or(Json());
  if (!json.contains("version") || !json["version"].is_number() || !json.contains("type"))
    return BadRKey("must be a JSON object with a type and a version");
  if (json["version"] > kRVersion) {
    return BadRKey("has version ", json["version"].dump(),
                   ", which is too new; this torchd reads up to ", kRVersion);
  }
  return json;
}

// R writes an empty map as [], and a list of one number as that number.
void ApplyRKey(const Json& json, StoredTensor& tensor) {
  const auto lists = [&](const char* map) {
    return json.contains(map) && json[map].contains(tensor.name);
  };
  if (lists("requires_grad")) tensor.requires_grad = json["requires_grad"][tensor.name];
  if (!lists("special_dtype")) return;
  const Json& special = json["special_dtype"][tensor.name];
  const Json& shape = special.at("shape");
  const absl::StatusOr<DType> dtype = ParseDType(special.at("dtype").get<std::string>());
  if (!dtype.ok() || ClassOf(*dtype) != DTypeClass::kComplex)
    throw std::invalid_argument("its dtype must be chalf, cfloat or cdouble");
  tensor.type = {*dtype, shape.is_array() ? shape.get<Shape>() : Shape{shape.get<int64_t>()}};
  if (ByteSize(*dtype, tensor.type.shape).value_or(UINT64_MAX) != tensor.data->size()) {
    throw std::invalid_argument(
        absl::StrCat(tensor.data->size(), " bytes cannot be ", Describe(tensor.type)));
  }
}

}  // namespace

bool IsFromR(const Metadata& metadata) { return metadata.contains(kRKey); }

bool IsRList(const Metadata& metadata) {
  return IsFromR(metadata) && ReadKey(metadata).value_or(Json())["type"] == "list";
}

absl::Status ApplyRLayout(Contents& contents) {
  if (!IsFromR(contents.metadata)) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const Json json, ReadKey(contents.metadata));
  for (StoredTensor& tensor : contents.tensors) {
    try {
      ApplyRKey(json, tensor);
    } catch (const std::exception& error) {
      return BadRKey("is wrong about ", Quote(tensor.name), ": ", CauseOf(error));
    }
  }
  if (json["type"] == "tensor" && contents.tensors.size() == 1)
    contents.outline = Outline{TensorIndex{0}};
  return absl::OkStatus();
}

absl::Status MoveToRLayout(Contents& contents, bool flat_complex) {
  using Ordered = nlohmann::ordered_json;
  ABSL_RETURN_IF_ERROR(ReadKey(contents.metadata).status());
  Ordered json = Ordered::parse(contents.metadata[kRKey]);
  if (contents.outline && contents.outline->As<TensorIndex>() != nullptr) {
    contents.tensors[0].name = kUnnamed;
    contents.outline.reset();
    json["type"] = "tensor";
  } else if (json["type"] == "tensor" ||
             (json["type"] == "module" &&
              std::ranges::count(contents.tensors, kRObject, &StoredTensor::name) == 0)) {
    json["type"] = "state_dict";
  }
  Ordered requires_grad;
  Ordered special;
  for (StoredTensor& tensor : contents.tensors) {
    if (std::exchange(tensor.requires_grad, false)) requires_grad[tensor.name] = true;
    const auto& [dtype, shape] = tensor.type;
    if (!flat_complex || ClassOf(dtype) != DTypeClass::kComplex) continue;
    special[tensor.name] = {{"shape", shape.size() == 1 ? Ordered(shape[0]) : Ordered(shape)},
                            {"dtype", dtype == DType::kC32   ? "chalf"
                                      : dtype == DType::kC64 ? "cfloat"
                                                             : "cdouble"}};
    tensor.type = {DType::kU8, {static_cast<int64_t>(tensor.data->size())}};
  }
  json["requires_grad"] = requires_grad.empty() ? Ordered::array() : requires_grad;
  json["special_dtype"] = special.empty() ? Ordered::array() : special;
  contents.metadata[kRKey] = json.dump(-1, ' ', false, Ordered::error_handler_t::replace);
  return absl::OkStatus();
}

}  // namespace torchd
