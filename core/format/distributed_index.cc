#include "core/format/distributed_index.h"

#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/base/text.h"
#include "core/format/nested.h"
#include "core/format/pickle.h"
#include "core/format/pickled_tensor.h"

namespace torchd {
namespace {

// Shared nodes let a small pickle stand for much text.
constexpr size_t kMaxDistributedName = 1024;
constexpr size_t kMaxDistributedEntries = 1'000'000;

const PickleNode& Required(const PickleNode& object, std::string_view name) {
  if (const PickleNode* value = object.Attribute(name)) return *value;
  throw std::invalid_argument(absl::StrCat("it lacks ", name));
}

std::string NameOfNode(const PickleNode& node) {
  if (node.text.size() > kMaxDistributedName || !IsUtf8(node.text))
    throw std::invalid_argument("a name is too long, or is not UTF-8");
  return node.type == PickleNode::Type::kInt ? absl::StrCat(node.integer) : node.text;
}

// Calls `visit` with each key and value of a dict, which may be null.
void ForEachPair(const PickleNode* dict, const auto& visit) {
  if (dict == nullptr) return;
  if (dict->items.size() > 2 * kMaxDistributedEntries)
    throw std::invalid_argument("it has too many entries");
  for (size_t i = 0; i + 1 < dict->items.size(); i += 2)
    visit(*dict->items[i], *dict->items[i + 1]);
}

std::map<std::string, DistributedValue> ValuesIn(const PickleNode& root) {
  std::map<std::string, DistributedValue> values;
  ForEachPair(&Required(root, "state_dict_metadata"),
              [&](const PickleNode& name, const PickleNode& about) {
                DistributedValue& value = values[NameOfNode(name)] = {{NameOfNode(name)}};
                if (const PickleNode* size = about.Attribute("size")) value.shape = ShapeIn(*size);
              });
  ForEachPair(root.Attribute("planner_data"), [&](const PickleNode& name, const PickleNode& keys) {
    const auto value = values.find(NameOfNode(name));
    if (value == values.end() || keys.items.empty() || keys.items.size() >= kMaxNesting) return;
    std::vector<std::string> path;
    path.reserve(keys.items.size());
    for (const PickleNode* key : keys.items) path.push_back(NameOfNode(*key));
    if (absl::StrJoin(path, ".") == value->first) value->second.path = std::move(path);
  });
  ForEachPair(
      &Required(root, "storage_data"), [&](const PickleNode& index, const PickleNode& place) {
        const auto value = values.find(NameOfNode(Required(index, "fqn")));
        if (value == values.end()) return;
        if (const PickleNode* transforms = place.Attribute("transform_descriptors");
            transforms != nullptr && !transforms->items.empty())
          throw std::invalid_argument("its values are compressed or otherwise transformed");
        const PickleNode* const corner = index.Attribute("offset");
        value->second.chunks.push_back({NameOfNode(Required(place, "relative_path")),
                                        static_cast<uint64_t>(Required(place, "offset").integer),
                                        static_cast<uint64_t>(Required(place, "length").integer),
                                        corner != nullptr && corner->type != PickleNode::Type::kNone
                                            ? ShapeIn(*corner)
                                            : Shape()});
      });
  return values;
}

}  // namespace

absl::StatusOr<std::map<std::string, DistributedValue>> ReadDistributedIndex(
    const ByteSource& file) {
  ABSL_ASSIGN_OR_RETURN(std::string bytes,
                        ReadAll(file));  // a client's file can only be read whole
  ABSL_ASSIGN_OR_RETURN(const Pickle pickle, ReadPickle(*StringSource(std::move(bytes))));
  try {
    return ValuesIn(*pickle.root);
  } catch (const std::invalid_argument& error) {
    return InvalidArgument("torchd cannot read this torch.distributed.checkpoint, as ",
                           error.what(), "; ", kHowToJoinDistributed);
  }
}

}  // namespace torchd
