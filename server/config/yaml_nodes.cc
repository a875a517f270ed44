#include "server/config/yaml_nodes.h"

#include <set>
#include <string>

#include "absl/strings/str_cat.h"

#include "core/base/text.h"

namespace torchd {

absl::Status At(const YAML::Node& node, const absl::Status& status) {
  if (node.Mark().is_null()) return status;
  return Annotate(status, absl::StrCat("line ", node.Mark().line + 1));
}

absl::Status Expected(const YAML::Node& node, std::string_view key, std::string_view what) {
  return At(node, InvalidArgument(Quote(key), " must be ", what,
                                  node.IsScalar() ? ", not " + Quote(node.Scalar()) : ""));
}

absl::Status ForEachKey(
    const YAML::Node& node, std::string_view name,
    absl::FunctionRef<absl::Status(const YAML::Node&, const YAML::Node&)> visit) {
  if (node.IsNull()) return absl::OkStatus();
  if (!node.IsMap()) return Expected(node, name, "a mapping of keys to values");
  std::set<std::string> keys;
  for (const auto& item : node) {
    if (!keys.insert(item.first.Scalar()).second) {
      return At(item.first,
                InvalidArgument("the key ", Quote(item.first.Scalar()), " is repeated"));
    }
    ABSL_RETURN_IF_ERROR(visit(item.first, item.second));
  }
  return absl::OkStatus();
}

std::vector<YAML::Node> Members(const YAML::Node& node) {
  if (node.IsNull()) return {};
  if (!node.IsSequence()) return {node};
  return {node.begin(), node.end()};
}

}  // namespace torchd
