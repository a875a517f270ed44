#include "core/format/annotations.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "absl/container/flat_hash_map.h"

#include "core/base/json.h"
#include "core/base/text.h"

namespace torchd {
namespace {

using Json = nlohmann::json;
using Places = absl::flat_hash_map<std::string, size_t>;

constexpr const char* kKey = "__torchd__";
constexpr int kVersion = 1;

absl::Status Bad(const auto&... problem) {
  return InvalidArgument("the metadata key ", kKey, " ", problem...);
}

size_t PlaceOf(const Places& places, const std::string& name) {
  const auto found = places.find(name);
  if (found == places.end()) throw std::invalid_argument("there is no tensor " + Quote(name));
  return found->second;
}

// Lists and scalars are plain JSON. An object is one of {"tensor": NAME}, {"dict": [[KEY, VALUE],
// ...]}, or {"float_bits": N} for NaN or an infinity.
Json WriteOutline(const Outline& node, const Contents& contents) {
  if (const auto* leaf = node.As<TensorIndex>())
    return {{"tensor", contents.tensors[leaf->index].name}};
  if (const auto* number = node.As<int64_t>()) return *number;
  if (const auto* number = node.As<double>())
    return std::isfinite(*number) ? Json(*number)
                                  : Json{{"float_bits", std::bit_cast<uint64_t>(*number)}};
  if (const auto* truth = node.As<bool>()) return *truth;
  if (const auto* text = node.As<std::string>()) return *text;
  if (node.As<std::monostate>() != nullptr) return nullptr;
  const bool is_dict = node.As<Outline::Dict>() != nullptr;
  Json members = Json::array();
  node.ForEachMember([&](const std::string& key, const Outline& member) {
    Json value = WriteOutline(member, contents);
    members.push_back(is_dict ? Json::array({key, std::move(value)}) : std::move(value));
  });
  return is_dict ? Json{{"dict", std::move(members)}} : members;
}

Outline ReadOutline(const Json& json, const Places& places) {
  if (json.is_null()) return {};
  if (json.is_boolean()) return {json.get<bool>()};
  if (json.is_number_integer()) return {json.get<int64_t>()};
  if (json.is_number()) return {json.get<double>()};
  if (json.is_string()) return {json.get<std::string>()};
  if (json.is_array()) {
    Outline::List list;
    list.reserve(json.size());
    for (const Json& member : json) list.push_back(ReadOutline(member, places));
    return {std::move(list)};
  }
  if (json.contains("tensor")) return {TensorIndex{PlaceOf(places, json["tensor"])}};
  if (json.contains("float_bits"))
    return {std::bit_cast<double>(json["float_bits"].get<uint64_t>())};
  Outline::Dict dict;
  for (const Json& member : json.at("dict"))
    dict.push_back({member.at(0), ReadOutline(member.at(1), places)});
  return {std::move(dict)};
}

// Tools that edit a file keep its metadata, so a tensor that __torchd__ names may be missing.
void Apply(const Json& json, Contents& contents) {
  using Names = std::map<std::string, std::string>;
  std::vector<StoredTensor>& tensors = contents.tensors;
  Places places;
  for (size_t i = 0; i < tensors.size(); ++i) places.emplace(tensors[i].name, i);
  for (const std::string& name : json.value("complex", std::vector<std::string>())) {
    if (!places.contains(name)) continue;
    auto& [dtype, shape] = tensors[places[name]].type;
    if ((dtype != DType::kF16 && dtype != DType::kF64) || shape.empty() || shape.back() != 2)
      throw std::invalid_argument(Quote(name) + " must be F16 or F64, with a last dimension of 2");
    dtype = dtype == DType::kF16 ? DType::kC32 : DType::kC128;
    shape.pop_back();
  }
  for (const auto& [name, stored] : json.value("ties", Names())) {
    if (!places.contains(stored) || !places.emplace(name, tensors.size()).second) continue;
    tensors.push_back(tensors[places[stored]]);
    tensors.back().name = name;
  }
  for (const auto& [name, kind] : json.value("kinds", Names())) {
    if (places.contains(name)) tensors[places[name]].kind = kind;
  }
  for (const std::string& name : json.value("requires_grad", std::vector<std::string>())) {
    if (places.contains(name)) tensors[places[name]].requires_grad = true;
  }
  if (json.contains("tree")) contents.outline = ReadOutline(json["tree"], places);
}

}  // namespace

absl::Status ApplyAnnotations(Contents& contents) {
  const auto found = contents.metadata.extract(kKey);
  if (found.empty()) return absl::OkStatus();
  const Json json = ParseJson(found.mapped()).value_or(Json());
  if (!json.contains("version") || !json["version"].is_number_unsigned())
    return Bad(R"(must be a JSON object such as {"version": 1, "kinds": {"TENSOR": "KIND"}})");
  if (json["version"] > kVersion) {
    return Bad("has version ", json["version"].dump(), ", and this torchd reads up to ", kVersion);
  }
  for (const std::string member : {"kinds", "ties", "requires_grad", "complex"}) {
    const bool is_map = member == "kinds" || member == "ties";
    const Json names = json.value(member, is_map ? Json::object() : Json::array());
    if ((is_map ? names.is_object() : names.is_array()) &&
        std::ranges::all_of(names, &Json::is_string))
      continue;
    return Bad("needs \"", member, "\" to ",
               is_map ? "map tensors' names to names" : "list tensors' names");
  }
  try {
    Apply(json, contents);
  } catch (const std::exception& error) {
    return Bad("is malformed: ", CauseOf(error));
  }
  return absl::OkStatus();
}

void MoveToAnnotations(Contents& contents, bool share_ties) {
  Json json = Json::object();
  if (contents.outline) json["tree"] = WriteOutline(*contents.outline, contents);
  absl::flat_hash_map<const ByteSource*, std::string> stored_as;
  std::vector<StoredTensor> stored;
  for (StoredTensor& tensor : contents.tensors) {
    if (!tensor.kind.empty()) json["kinds"][tensor.name] = tensor.kind;
    if (tensor.requires_grad) json["requires_grad"].push_back(tensor.name);
    const auto [first, is_new] = stored_as.emplace(tensor.data.get(), tensor.name);
    if (share_ties && !is_new) {
      json["ties"][tensor.name] = first->second;
      continue;
    }
    if (!IsInSafetensors(tensor.type.dtype)) {
      json["complex"].push_back(tensor.name);
      tensor.type.dtype = RealPartOf(tensor.type.dtype);
      tensor.type.shape.push_back(2);
    }
    stored.push_back(std::move(tensor));
  }
  contents.tensors = std::move(stored);
  contents.outline.reset();
  contents.metadata.erase(kKey);
  if (json.empty()) return;
  json["version"] = kVersion;
  // transformers refuses a file that has metadata without this.
  if (contents.metadata.empty()) contents.metadata["format"] = "pt";
  contents.metadata[kKey] = json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace torchd
