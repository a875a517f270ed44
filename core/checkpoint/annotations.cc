#include "core/checkpoint/annotations.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

#include "core/format/json.h"

namespace torchd {
namespace {

using Json = nlohmann::json;

constexpr const char* kKey = "__torchd__";
constexpr int kVersion = 1;

absl::Status Bad(std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat("the metadata key ", kKey, " ", problem));
}

}  // namespace

absl::StatusOr<Annotations> ReadAnnotations(const Metadata& metadata) {
  const auto found = metadata.find(kKey);
  if (found == metadata.end()) return Annotations();
  const Json json = ParseJson(found->second).value_or(Json());
  if (!json.contains("version") || !json["version"].is_number_unsigned())
    return Bad(R"(must be a JSON object such as {"version": 1, "kinds": {"TENSOR": "KIND"}})");
  if (json["version"] > kVersion) {
    return Bad(absl::StrCat("has version ", json["version"].dump(),
                            ", and this torchd reads up to ", kVersion));
  }
  const Json kinds = json.value("kinds", Json::object());
  if (!kinds.is_object() || !std::ranges::all_of(kinds, &Json::is_string))
    return Bad(R"(needs "kinds" to map tensors' names to kinds' names)");
  return Annotations{.kinds = kinds};
}

void WriteAnnotations(const Annotations& annotations, Metadata& metadata) {
  metadata.erase(kKey);
  if (annotations.kinds.empty()) return;
  metadata[kKey] = Json{{"version", kVersion}, {"kinds", annotations.kinds}}.dump(
      -1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace torchd
