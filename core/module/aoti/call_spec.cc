#include "core/module/aoti/call_spec.h"

#include <algorithm>

#include "absl/status/status_macros.h"

#include "core/format/json.h"
#include "core/module/signature.h"

namespace torchd {
namespace {

using Json = nlohmann::json;

// The keys of a dict, a dataclass or one of transformers' outputs; empty for a tuple or a list. The
// spec has only the class of a named tuple, and not its fields.
std::vector<std::string> KeysOf(const Json& node) {
  Json context = node.at("context");
  if (context.is_string()) context = ParseJson(context.get<std::string>()).value_or(Json());
  if (context.contains("dict_context")) context = Json(context["dict_context"]);
  if (context.is_array() && !context.empty() && context[0].is_array()) context = Json(context[0]);
  std::vector<std::string> keys;
  if (!context.is_array() || context.size() != node.at("children_spec").size()) return keys;
  for (const Json& key : context)
    keys.push_back(key.is_string() ? key.get<std::string>() : key.dump());
  return keys;
}

void ListLeaves(const Json& node, const std::string& name, std::vector<std::string>& names) {
  if (node.at("type").is_null()) {
    names.push_back(OrOutput(name));
    return;
  }
  const std::vector<std::string> keys = KeysOf(node);
  for (size_t i = 0; const Json& child : node.at("children_spec")) {
    ListLeaves(child, keys.empty() ? ByIndex(name, i) : ByKey(name, keys[i]), names);
    ++i;
  }
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ArgumentNames(std::string_view in_spec) {
  ABSL_ASSIGN_OR_RETURN(const Json spec, ParseJson(in_spec));
  const Json& parts = spec.at(1).at("children_spec");
  const Json& positional = parts.at(0).at("children_spec");
  std::vector<std::string> names;
  ListLeaves(positional.size() == 1 ? positional[0] : parts[0], "input", names);
  const bool clashes = std::ranges::count(KeysOf(parts.at(1)), "input") > 0 && !names.empty();
  for (std::string& name : names) name.insert(0, clashes ? "_" : "");
  ListLeaves(parts[1], "", names);
  return names;
}

absl::StatusOr<std::vector<std::string>> ResultNames(std::string_view out_spec) {
  ABSL_ASSIGN_OR_RETURN(const Json spec, ParseJson(out_spec));
  std::vector<std::string> names;
  ListLeaves(spec.at(1), "", names);
  return names;
}

}  // namespace torchd
