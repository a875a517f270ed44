#include "core/module/call_spec.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

#include "core/base/json.h"
#include "core/module/signature.h"

namespace torchd {
namespace {

using Json = nlohmann::json;

// The keys of a dict, a dataclass, a named tuple or one of transformers' outputs. Empty for a tuple
// or a list.
std::vector<std::string> KeysOf(const Json& node, const CallNames& names) {
  Json context = node.at("context");
  if (context.is_string() && names.fields.contains(context))
    context = names.fields.at(context.get<std::string>());
  if (context.is_string()) context = ParseJson(context.get<std::string>()).value_or(Json());
  if (context.contains("dict_context")) context = Json(context["dict_context"]);
  if (context.is_array() && !context.empty() && context[0].is_array()) context = Json(context[0]);
  std::vector<std::string> keys;
  if (!context.is_array() || context.size() != node.at("children_spec").size()) return keys;
  for (const Json& key : context)
    keys.push_back(key.is_string() ? key.get<std::string>() : key.dump());
  return keys;
}

void ListLeaves(const Json& node, const Leaf& outer, const CallNames& names,
                std::vector<Leaf>& leaves) {
  if (node.at("type").is_null()) {
    leaves.push_back({OrOutput(outer.name), outer.path});
    return;
  }
  const std::vector<std::string> keys = KeysOf(node, names);
  for (size_t i = 0; const Json& child : node.at("children_spec")) {
    const std::string key = keys.empty() ? absl::StrCat(i) : keys[i];
    ListLeaves(child,
               {keys.empty() ? ByIndex(outer.name, i) : ByKey(outer.name, key),
                absl::StrCat(outer.path, "[", key, "]")},
               names, leaves);
    ++i;
  }
}

}  // namespace

absl::StatusOr<std::vector<Leaf>> ArgumentsOf(std::string_view in_spec, const CallNames& names) {
  ABSL_ASSIGN_OR_RETURN(const Json spec, ParseJson(in_spec));
  const Json& parts = spec.at(1).at("children_spec");
  const Json& positional = parts.at(0).at("children_spec");
  std::vector<Leaf> leaves;
  if (names.arguments.size() >= positional.size()) {
    for (size_t i = 0; i < positional.size(); ++i)
      ListLeaves(positional[i], {names.arguments[i], absl::StrCat("ARGS[", i, "]")}, names, leaves);
  } else {
    const bool is_lone = positional.size() == 1;
    ListLeaves(is_lone ? positional[0] : parts[0], {"input", is_lone ? "ARGS[0]" : "ARGS"}, names,
               leaves);
    const bool clashes = std::ranges::count(KeysOf(parts.at(1), names), "input") > 0;
    for (Leaf& leaf : leaves) leaf.name.insert(0, clashes ? "_" : "");
  }
  ListLeaves(parts[1], {"", "KWARGS"}, names, leaves);
  return leaves;
}

absl::StatusOr<std::vector<Leaf>> ResultsOf(std::string_view out_spec, const CallNames& names) {
  ABSL_ASSIGN_OR_RETURN(const Json spec, ParseJson(out_spec));
  std::vector<Leaf> leaves;
  ListLeaves(spec.at(1), {"", "RESULT"}, names, leaves);
  return leaves;
}

}  // namespace torchd
