#include "core/checkpoint/open.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"

#include "core/base/text.h"
#include "core/checkpoint/distributed.h"
#include "core/checkpoint/fragments.h"
#include "core/checkpoint/r_checkpoint.h"
#include "core/checkpoint/zip_archive.h"
#include "core/format/expansion.h"
#include "core/format/file_kind.h"
#include "core/format/safetensors_file.h"
#include "core/format/torch_save.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

constexpr size_t kMaxTensors = 250'000;  // in one file

absl::StatusOr<Contents> ReadByKind(const SharedBytes& file) {
  const FileKind kind = GuessFileKind(*file);
  if (kind == FileKind::kOldTorchSave) return ReadOldTorchSave(file);
  if (kind == FileKind::kRds || kind == FileKind::kCompressed)
    return CatchErrors([&] { return ReadOldRCheckpoint(file); });
  if (kind != FileKind::kTorchSave) return ReadSafetensors(file);
  ABSL_ASSIGN_OR_RETURN(const auto archive, ZipArchive::Open(file));
  return CatchErrors([&] {
    return ReadTorchSave([&](const std::string& name) { return archive->Member(name); });
  });
}

absl::StatusOr<Contents> OpenOne(const NamedBytes& file) {
  absl::StatusOr<Contents> contents = ReadByKind(file.bytes);
  if (!contents.ok()) return Annotate(contents.status(), Printable(file.name));
  if (contents->tensors.size() > kMaxTensors) {
    return InvalidArgument(Printable(file.name), ": it has ", contents->tensors.size(),
                           " tensors, and a file may have ", kMaxTensors);
  }
  uint64_t room = MaxExpansionOf(file.bytes->size());
  for (const StoredTensor& tensor : contents->tensors) {
    if (tensor.data->size() > room) {
      return InvalidArgument(Printable(file.name), ": its tensors expand to over ",
                             HumanBytes(MaxExpansionOf(file.bytes->size())), ", at ",
                             Quote(tensor.name));
    }
    room -= tensor.data->size();
  }
  return contents;
}

absl::Status TakeListed(Contents shard, const std::vector<std::string>& listed, Contents& whole,
                        std::vector<std::string>& unlisted, std::set<std::string>& disputed) {
  absl::flat_hash_set<std::string_view> wanted(listed.begin(), listed.end());
  for (StoredTensor& tensor : shard.tensors) {
    if (wanted.erase(tensor.name) > 0) {
      whole.tensors.push_back(std::move(tensor));
    } else {
      unlisted.push_back(tensor.name);
    }
  }
  for (const auto& [key, value] : shard.metadata) {
    if (whole.metadata.emplace(key, value).first->second != value) disputed.insert(key);
  }

  if (wanted.empty()) return absl::OkStatus();
  return InvalidArgument("it lacks ", Quote(std::ranges::min(wanted)),
                         ", which the index says it has");
}

absl::StatusOr<Contents> OpenShards(const NamedBytes& index_file,
                                    std::span<const NamedBytes> files) {
  const absl::StatusOr<ShardIndex> index = ReadShardIndex(*index_file.bytes);
  ABSL_RETURN_IF_ERROR(Annotate(index.status(), Printable(index_file.name)));
  for (const NamedBytes& file : files) {
    if (&file == &index_file || index->tensors.contains(file.name)) continue;
    return InvalidArgument(Quote(file.name), " is not one of the shards in ",
                           Quote(index_file.name));
  }
  Contents whole{.metadata = index->metadata};
  std::vector<std::string> unlisted;
  std::set<std::string> disputed;
  for (const auto& [name, listed] : index->tensors) {
    const auto file = std::ranges::find(files, name, &NamedBytes::name);
    if (file == files.end())
      return InvalidArgument(Quote(name), ", a shard of ", Quote(index_file.name), ", is missing");
    ABSL_ASSIGN_OR_RETURN(Contents shard, OpenOne(*file));
    ABSL_RETURN_IF_ERROR(
        Annotate(TakeListed(std::move(shard), listed, whole, unlisted, disputed), Printable(name)));
  }
  if (!unlisted.empty())
    whole.notes.push_back("passed over what the index does not list: " + QuoteList(unlisted));
  if (!disputed.empty()) {
    whole.notes.push_back("took the first value of metadata on which the shards disagree: " +
                          QuoteList(std::vector(disputed.begin(), disputed.end())));
  }
  return whole;
}

// Null if there is none.
const NamedBytes* FindIndex(std::span<const NamedBytes> files) {
  const auto index = std::ranges::find_if(
      files, [](const NamedBytes& file) { return LooksLikeIndex(*file.bytes); });
  return index != files.end() ? &*index : nullptr;
}

// Removes and returns the files of a sentence model's steps. They follow the first file, are in
// subfolders, and are not shards.
absl::StatusOr<std::vector<NamedBytes>> TakeStepFiles(std::vector<NamedBytes>& files) {
  const auto is_inside = [](const NamedBytes& file) { return absl::StrContains(file.name, '/'); };
  if (files.empty() || std::none_of(files.begin() + 1, files.end(), is_inside))
    return std::vector<NamedBytes>();
  ShardIndex index;
  if (const NamedBytes* found = FindIndex(files)) {
    ABSL_ASSIGN_OR_RETURN(index, ReadShardIndex(*found->bytes));
  }
  const auto first =
      std::stable_partition(files.begin() + 1, files.end(), [&](const NamedBytes& file) {
        return !is_inside(file) || index.tensors.contains(file.name) || LooksLikeIndex(*file.bytes);
      });
  std::vector<NamedBytes> steps(first, files.end());
  files.erase(first, files.end());
  return steps;
}

absl::StatusOr<Contents> OpenMain(std::span<const NamedBytes> files) {
  const NamedBytes* const index = FindIndex(files);
  if (index != nullptr && GuessFileKind(*index->bytes) == FileKind::kDistributedIndex)
    return CatchErrors([&] { return OpenDistributed(*index->bytes, files, OpenOne); });
  if (index != nullptr) return OpenShards(*index, files);
  if (files.size() != 1) {
    return InvalidArgument("a checkpoint is one file, or shards with their index; none of these ",
                           files.size(), " files is an index");
  }
  if (files[0].name.ends_with(".distcp")) {
    return InvalidArgument(Quote(files[0].name),
                           " is one part of a torch.distributed.checkpoint; give its folder");
  }
  ABSL_ASSIGN_OR_RETURN(Contents contents, OpenOne(files[0]));
  contents.fragment = DescribeFragment(files[0].name, contents);
  return contents;
}

}  // namespace

absl::StatusOr<Contents> OpenCheckpoint(std::span<const NamedBytes> files) {
  std::vector<NamedBytes> main(files.begin(), files.end());
  ABSL_ASSIGN_OR_RETURN(const std::vector<NamedBytes> steps, TakeStepFiles(main));
  ABSL_ASSIGN_OR_RETURN(Contents contents, OpenMain(main));
  for (const NamedBytes& file : steps) {
    ABSL_ASSIGN_OR_RETURN(Contents step, OpenOne(file));
    for (StoredTensor& tensor : step.tensors) {
      tensor.name.insert(0, file.name.substr(0, file.name.rfind('/')) + ".");
      if (auto* dict =
              contents.outline ? std::get_if<Outline::Dict>(&contents.outline->value) : nullptr)
        dict->push_back({tensor.name, {TensorIndex{contents.tensors.size()}}});
      contents.tensors.push_back(std::move(tensor));
    }
  }
  return contents;
}

}  // namespace torchd
