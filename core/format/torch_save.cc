#include "core/format/torch_save.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/format/pickle.h"
#include "core/format/pickled_tensor.h"

namespace torchd {
namespace {

using Type = PickleNode::Type;
using FindStorage = absl::FunctionRef<absl::StatusOr<SharedBytes>(const std::string& key)>;

// Shared nodes let a small pickle expand to a huge tree. This limits its nodes, names and strings.
constexpr uint64_t kMaxTreeBytes = uint64_t{1} << 30U;
constexpr uint64_t kNodeBytes = 128;

// Recognises a pickled nn.Module by `_parameters`, which is among its first attributes.
bool IsWholeModel(const PickleNode& node) {
  return node.state != nullptr &&
         std::ranges::any_of(std::views::take(node.state->items, 32),
                             [](const PickleNode* key) { return key->text == "_parameters"; });
}

// Alternating keys and values. Python 2 passed an OrderedDict's pairs as a constructor argument.
std::vector<const PickleNode*> PairsOf(const PickleNode& dict) {
  if (!dict.items.empty() || dict.arguments == nullptr || dict.arguments->items.size() != 1)
    return dict.items;
  std::vector<const PickleNode*> pairs;
  for (const PickleNode* pair : dict.arguments->items[0]->items) {
    if (pair->items.size() != 2) break;
    pairs.insert(pairs.end(), pair->items.begin(), pair->items.end());
  }
  return pairs;
}

// Turns a pickle's nodes into an outline and its tensors.
class Walker {
 public:
  explicit Walker(FindStorage find_storage) : find_storage_(find_storage) {}

  absl::StatusOr<Contents> Read(const PickleNode& root) && {
    if (IsWholeModel(root)) {
      return InvalidArgument(
          "the file is a pickled whole model, which only Python can rebuild; save its weights "
          "with torch.save(model.state_dict(), path)");
    }
    ABSL_ASSIGN_OR_RETURN(std::optional<Outline> outline, Visit(root, ""));
    contents_.outline = std::move(outline).value_or(Outline());
    const auto note = [&](std::string_view what, const std::vector<std::string>& paths) {
      if (!paths.empty()) contents_.notes.push_back(absl::StrCat(what, ": ", QuoteList(paths)));
    };
    note("passed over a pickled whole model, whose state_dict() could be read", models_);
    note(
        "passed over each DTensor or ShardedTensor of which the file has only one rank's part "
        "(save "
        "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), or use "
        "torch.distributed.checkpoint.save)",
        shards_);
    note("passed over what is not plain data", skipped_);
    note(absl::StrCat("passed over what is nested ", kMaxNesting, " deep, or in itself"), deep_);
    return std::move(contents_);
  }

 private:
  using Visited = absl::StatusOr<std::optional<Outline>>;  // nullopt for a skipped node

  Visited Visit(const PickleNode& node, const std::string& path) {
    bytes_ += kNodeBytes + path.size() + node.text.size();
    if (bytes_ > kMaxTreeBytes)
      return InvalidArgument("its lists and dicts expand to over ", HumanBytes(kMaxTreeBytes));
    if (node.type == Type::kNone) return Outline();
    if (node.type == Type::kBool) return Outline{node.integer != 0};
    if (node.type == Type::kInt) return Outline{node.integer};
    if (node.type == Type::kFloat) return Outline{node.real};
    if (node.type == Type::kString) return Outline{node.text};
    if (node.type == Type::kList || node.type == Type::kDict ||
        node.Callee() == "collections.OrderedDict" ||
        (node.type == Type::kCall && !node.items.empty())) {
      if (parents_.size() >= kMaxNesting || std::ranges::count(parents_, &node) > 0) {
        deep_.push_back(path);
        return std::nullopt;
      }
      parents_.push_back(&node);
      const absl::Cleanup leave = [this] { parents_.pop_back(); };
      return node.type == Type::kList ? VisitList(node, path) : VisitDict(node, path);
    }
    Visited tensor = VisitTensor(node, path);
    if (!tensor.ok()) return Annotate(tensor.status(), absl::StrCat("tensor ", Quote(path)));
    if (tensor->has_value()) return tensor;
    (IsWholeModel(node) ? models_ : IsDistributedTensor(node) ? shards_ : skipped_).push_back(path);
    if (node.Callee().starts_with("torch._") || IsDistributedTensor(node))
      contents_.unread_tensors.push_back(path);
    return tensor;
  }

  Visited VisitList(const PickleNode& node, const std::string& path) {
    Outline::List list;
    for (const PickleNode* item : node.items) {
      ABSL_ASSIGN_OR_RETURN(std::optional<Outline> member,
                            Visit(*item, PathTo(path, absl::StrCat(list.size()))));
      list.push_back(std::move(member).value_or(Outline()));
    }
    return Outline{std::move(list)};
  }

  Visited VisitDict(const PickleNode& node, const std::string& path) {
    Outline::Dict dict;
    const std::vector<const PickleNode*> pairs = PairsOf(node);
    for (size_t i = 0; i + 1 < pairs.size(); i += 2) {
      const PickleNode& key = *pairs[i];
      if (key.type != Type::kString && key.type != Type::kInt) {
        bytes_ += kNodeBytes + path.size();
        skipped_.push_back(PathTo(path, "(a key of another type)"));
        continue;
      }
      std::string name = key.type == Type::kInt ? absl::StrCat(key.integer) : key.text;
      if (!IsUtf8(name)) name = Printable(name);
      ABSL_ASSIGN_OR_RETURN(std::optional<Outline> member,
                            Visit(*pairs[i + 1], PathTo(path, name)));
      if (member) dict.push_back({std::move(name), *std::move(member)});
    }
    return Outline{std::move(dict)};
  }

  Visited VisitTensor(const PickleNode& node, const std::string& path) {
    ABSL_ASSIGN_OR_RETURN(const std::optional<PickledTensor> tensor, TensorIn(node));
    if (!tensor) return std::nullopt;
    bytes_ += 4 * kNodeBytes;
    SharedBytes& data = views_[{tensor->storage_key, tensor->view}];
    if (data == nullptr) {
      SharedBytes& storage = storages_[tensor->storage_key];
      if (storage == nullptr) {
        ABSL_ASSIGN_OR_RETURN(storage, find_storage_(tensor->storage_key));
      }
      ABSL_ASSIGN_OR_RETURN(data, ViewOf(storage, tensor->view));
    }
    contents_.tensors.push_back({.name = path,
                                 .type = tensor->type(),
                                 .data = data,
                                 .requires_grad = tensor->requires_grad});
    return Outline{TensorIndex{contents_.tensors.size() - 1}};
  }

  const FindStorage find_storage_;
  Contents contents_;
  std::map<std::string, SharedBytes> storages_;
  std::map<std::pair<std::string, StridedView>, SharedBytes> views_;
  std::vector<const PickleNode*> parents_;
  std::vector<std::string> models_;
  std::vector<std::string> shards_;
  std::vector<std::string> skipped_;
  std::vector<std::string> deep_;
  uint64_t bytes_ = 0;
};

// Each storage is an 8-byte element count, then the elements. Storages are in the order of `keys`.
absl::StatusOr<std::map<std::string, SharedBytes>> FindOldStorages(const SharedBytes& file,
                                                                   const Pickle& data,
                                                                   const Pickle& keys) {
  std::map<std::string, uint64_t> element_sizes;
  for (const PickleNode& node : data.nodes) {
    if (const auto storage = StorageIn(node)) element_sizes[storage->key] = storage->element_size;
  }
  std::map<std::string, SharedBytes> storages;
  uint64_t offset = keys.end;
  for (const PickleNode* key : keys.root->items) {
    const uint64_t element_size = element_sizes[key->text];
    if (element_size == 0)
      return InvalidArgument("the storage ", Quote(key->text), " is of an unknown type");
    std::array<char, 8> count{};
    const bool has_count = file->ReadAt(offset, count).ok();
    offset += count.size();
    if (!has_count || std::bit_cast<uint64_t>(count) > (file->size() - offset) / element_size)
      return InvalidArgument("the file is truncated: it has only ", file->size(), " bytes");
    const uint64_t size = std::bit_cast<uint64_t>(count) * element_size;
    storages[key->text] = Slice(file, std::exchange(offset, offset + size), size);
  }
  return storages;
}

}  // namespace

absl::StatusOr<Contents> ReadTorchSave(
    absl::FunctionRef<absl::StatusOr<SharedBytes>(const std::string& name)> record) {
  if (const absl::StatusOr<SharedBytes> order = record("byteorder");
      order.ok() && (*order)->size() == 3 && ReadAll(**order).value_or("") == "big") {
    return InvalidArgument(
        "it was saved on a big-endian machine; load it in PyTorch and save it as safetensors");
  }
  ABSL_ASSIGN_OR_RETURN(const SharedBytes bytes, record("data.pkl"));
  ABSL_ASSIGN_OR_RETURN(const Pickle pickle, ReadPickle(*bytes));
  const auto find_storage = [&](const std::string& key) { return record("data/" + key); };
  // In C++, torch::save writes a tensor as the only attribute of an object.
  const PickleNode& root = *pickle.root;
  return Walker(find_storage)
      .Read(root.Callee() == "__torch__.Module" && root.state != nullptr ? *root.state : root);
}

absl::StatusOr<Contents> ReadOldTorchSave(const SharedBytes& file) {
  // Skip three pickles: a magic number, a version, and a description of the machine. The data is
  // little-endian whatever the description says.
  uint64_t offset = 0;
  for (int i = 0; i < 3; ++i) {
    ABSL_ASSIGN_OR_RETURN(const Pickle preamble, ReadPickle(*file, offset));
    offset = preamble.end;
  }
  ABSL_ASSIGN_OR_RETURN(const Pickle data, ReadPickle(*file, offset));
  ABSL_ASSIGN_OR_RETURN(const Pickle keys, ReadPickle(*file, data.end));
  ABSL_ASSIGN_OR_RETURN(const auto storages, FindOldStorages(file, data, keys));
  const auto find_storage = [&](const std::string& key) -> absl::StatusOr<SharedBytes> {
    if (storages.contains(key)) return storages.at(key);
    return InvalidArgument("the file lacks the storage ", Quote(key));
  };
  return Walker(find_storage).Read(*data.root);
}

}  // namespace torchd
