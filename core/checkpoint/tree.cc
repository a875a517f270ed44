#include "core/checkpoint/tree.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/checkpoint/checkpoint.h"
#include "core/checkpoint/open.h"
#include "core/format/output_file.h"
#include "core/format/safetensors_file.h"

namespace torchd {
namespace {

// The same lists, dicts and scalars, with `convert(leaf, path)` for each leaf.
template <typename To, typename From, typename Convert>
Nested<To> Map(const Nested<From>& node, const std::string& path, const Convert& convert) {
  return std::visit(
      [&]<typename T>(const T& value) -> Nested<To> {
        if constexpr (std::is_same_v<T, From>) {
          return {convert(value, path)};
        } else if constexpr (std::is_same_v<T, typename Nested<From>::List>) {
          typename Nested<To>::List list;
          node.ForEachMember([&](const std::string& key, const Nested<From>& member) {
            list.push_back(Map<To>(member, PathTo(path, key), convert));
          });
          return {std::move(list)};
        } else if constexpr (std::is_same_v<T, typename Nested<From>::Dict>) {
          typename Nested<To>::Dict dict;
          node.ForEachMember([&](const std::string& key, const Nested<From>& member) {
            dict.push_back({key, Map<To>(member, PathTo(path, key), convert)});
          });
          return {std::move(dict)};
        } else {
          return {value};
        }
      },
      node.value);
}

absl::Status Check(const Tree& node, const std::string& path, size_t depth) {
  const auto refuse = [&](std::string_view problem) {
    return InvalidArgument("cannot save ", Quote(path), ": ", problem);
  };
  if (depth > kMaxNesting) return refuse(absl::StrCat("it is over ", kMaxNesting, " levels deep"));
  const auto* text = node.As<std::string>();
  if (!IsUtf8(path) || (text != nullptr && !IsUtf8(*text))) return refuse("text must be UTF-8");
  absl::Status status;
  std::set<std::string> keys;
  node.ForEachMember([&](const std::string& key, const Tree& member) {
    if (!keys.insert(key).second) status.Update(refuse("it has the key " + Quote(key) + " twice"));
    if (status.ok()) status = Check(member, PathTo(path, key), depth + 1);
  });
  return status;
}

// Whether plain safetensors can hold the tree, with no annotations.
bool IsFlat(const Tree& tree) {
  const auto* dict = tree.As<Tree::Dict>();
  return dict != nullptr && std::ranges::all_of(*dict, [](const Tree::Member& member) {
           return member.value.As<at::Tensor>() != nullptr && member.key != "__metadata__";
         });
}

absl::StatusOr<SharedBytes> Write(const Tree& tree, const Metadata& metadata) {
  ABSL_RETURN_IF_ERROR(Check(tree, "", 0));
  NamedTensors tensors;
  std::set<std::string> names = {"__metadata__"};
  Outline outline =
      Map<TensorIndex>(tree, "", [&](const at::Tensor& tensor, const std::string& path) {
        std::string name = tree.As<at::Tensor>() != nullptr ? "tensor" : path;
        while (!names.insert(name).second) name += '_';
        tensors.emplace_back(name, tensor);
        return TensorIndex{tensors.size() - 1};
      });
  ABSL_ASSIGN_OR_RETURN(Contents contents, ContentsOf(tensors));
  contents.metadata = metadata;
  if (!IsFlat(tree)) contents.outline = std::move(outline);
  return WriteSafetensors(std::move(contents), {.share_ties = true});
}

absl::StatusOr<LoadedTree> Read(std::span<const NamedBytes> files, const LoadTreeOptions& options) {
  ABSL_ASSIGN_OR_RETURN(Contents contents, OpenCheckpoint(files));
  ABSL_ASSIGN_OR_RETURN(
      const NamedTensors tensors,
      ReadTensors(contents, options.kinds ? &*options.kinds : nullptr, options.device));
  LoadedTree loaded{.metadata = std::move(contents.metadata), .notes = std::move(contents.notes)};
  if (contents.outline) {
    loaded.tree = Map<at::Tensor>(*contents.outline, "", [&](TensorIndex leaf, const std::string&) {
      return tensors[leaf.index].second;
    });
  } else {
    Tree::Dict& dict = loaded.tree.value.emplace<Tree::Dict>();
    for (const auto& [name, tensor] : tensors) dict.push_back({name, {tensor}});
  }
  return loaded;
}

}  // namespace

absl::Status SaveTree(const Tree& tree, const std::filesystem::path& file,
                      const Metadata& metadata) {
  ABSL_ASSIGN_OR_RETURN(const SharedBytes bytes, Write(tree, metadata));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> output, OutputFile::Create(file));
  ABSL_RETURN_IF_ERROR(
      ForEachChunk(*bytes, [&](std::string_view chunk) { return output->Append(chunk); }));
  return output->Commit();
}

absl::StatusOr<std::string> SaveTreeToBytes(const Tree& tree, const Metadata& metadata) {
  ABSL_ASSIGN_OR_RETURN(const SharedBytes bytes, Write(tree, metadata));
  return ReadAll(*bytes);
}

absl::StatusOr<LoadedTree> LoadTree(const std::filesystem::path& path,
                                    const LoadTreeOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<NamedBytes> files, OpenCheckpointFiles(path));
  return Read(files, options);
}

absl::StatusOr<LoadedTree> LoadTreeFromBytes(std::string bytes, const LoadTreeOptions& options) {
  const NamedBytes file{"the checkpoint", StringSource(std::move(bytes))};
  return Read({&file, 1}, options);
}

}  // namespace torchd
