#include "core/format/shards.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/format/file_kind.h"
#include "core/format/model_layout.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr uint64_t kMaxIndexSize = 100'000'000;

// Sorted. Empty if the folder cannot be read.
std::vector<std::string> NamesIn(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error))
    names.push_back(entry->path().filename());
  std::ranges::sort(names);
  return names;
}

bool Exists(const fs::path& path) {
  std::error_code error;
  return fs::symlink_status(path, error).type() != fs::file_type::not_found;
}

}  // namespace

bool LooksLikeIndex(const ByteSource& file) { return GuessFileKind(file) == FileKind::kJson; }

absl::StatusOr<ShardIndex> ReadShardIndex(const ByteSource& file) {
  absl::Status no_index = absl::InvalidArgumentError(
      R"(the file is JSON text, but not a checkpoint's index, whose "weight_map" gives each )"
      "tensor's file");
  if (file.size() > kMaxIndexSize) return no_index;
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadAll(file));
  ABSL_ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  if (!json.contains("weight_map") || !json["weight_map"].is_object()) return no_index;
  ShardIndex index;
  for (const auto& [tensor, shard] : json["weight_map"].items()) {
    if (!shard.is_string()) return no_index;
    ABSL_RETURN_IF_ERROR(CheckRelativeName(shard.get<std::string>()));
    index.tensors[fs::path(shard.get<std::string>()).lexically_normal()].push_back(tensor);
  }
  if (json.contains("metadata") && json["metadata"].is_object()) {
    for (const auto& [key, value] : json["metadata"].items())
      index.metadata[key] = value.is_string() ? value.get<std::string>() : value.dump();
  }
  return index;
}

absl::StatusOr<std::vector<NamedBytes>> OpenWithShards(
    const std::string& name,
    absl::FunctionRef<absl::StatusOr<SharedBytes>(const std::string& name)> open) {
  ABSL_ASSIGN_OR_RETURN(const SharedBytes first, open(name));
  std::vector<NamedBytes> files = {{name, first}};
  if (!LooksLikeIndex(*first)) return files;
  const absl::StatusOr<ShardIndex> index = ReadShardIndex(*first);
  ABSL_RETURN_IF_ERROR(Annotate(index.status(), Printable(name)));
  for (const auto& [shard, tensors] : index->tensors) {
    absl::StatusOr<SharedBytes> bytes = open(shard);
    ABSL_RETURN_IF_ERROR(Annotate(bytes.status(), absl::StrCat("a shard of ", Printable(name))));
    files.push_back({shard, *std::move(bytes)});
  }
  return files;
}

bool IsNamedLikeCheckpoint(const std::string& name) {
  return MatchesAny(std::vector<std::string>{"*.index.json", "*.safetensors", "*.pt", "*.pth",
                                             "*.ckpt", "*.bin"},
                    name) &&
         !MatchesAny(std::vector<std::string>{"*-0*-of-0*", "optimizer*", "rng_state*", "scaler*",
                                              "scheduler*", "training_args*"},
                     name);
}

std::vector<std::string> LikelyCheckpoints(const std::vector<std::string>& names) {
  std::vector<std::string> files;
  std::vector<std::string> indexes;
  for (const std::string& name : names) {
    if (IsNamedLikeCheckpoint(name)) (name.ends_with(".json") ? indexes : files).push_back(name);
  }
  return indexes.empty() ? files : indexes;
}

absl::StatusOr<fs::path> FindCheckpoint(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return path;
  ABSL_ASSIGN_OR_RETURN(const std::string name, CheckpointNameIn(path));
  if (!name.empty()) return path / name;
  std::vector<std::string> files = LikelyCheckpoints(NamesIn(path));
  if (files.size() == 1) return path / files[0];
  return absl::NotFoundError(absl::StrCat(
      Quote(path.native()),
      " has no model.safetensors, pytorch_model.bin or shard index; name the ", "checkpoint's file",
      files.empty() ? "" : ", such as one of " + QuoteList(files)));
}

absl::StatusOr<std::vector<NamedBytes>> OpenCheckpointFiles(const fs::path& path) {
  ABSL_ASSIGN_OR_RETURN(const fs::path file, FindCheckpoint(path));
  return OpenWithShards(file.filename(),
                        [&](const std::string& name) -> absl::StatusOr<SharedBytes> {
                          return OpenFile(file.parent_path() / name);
                        });
}

std::vector<std::string> NewerCheckpointsBeside(const fs::path& used) {
  std::error_code error;
  const fs::file_time_type written = fs::last_write_time(used, error);
  std::vector<std::string> names = error ? std::vector<std::string>() : NamesIn(used.parent_path());
  std::erase_if(names, [&](const std::string& name) {
    return !IsNamedLikeCheckpoint(name) || name.starts_with('.') || name == "model.pt" ||
           fs::last_write_time(used.parent_path() / name, error) <= written;
  });
  return names;
}

absl::StatusOr<std::string> CheckpointNameIn(const fs::path& folder) {
  if (const auto config = OpenFile(folder / "config.json");
      config.ok() && (*config)->size() <= kMaxDescribingFileSize) {
    ABSL_ASSIGN_OR_RETURN(const std::string text, ReadAll(**config));
    absl::StatusOr<std::string> named = WeightsNamedIn(text);
    if (!named.ok() || !named->empty()) return named;
  }
  const auto* found = std::ranges::find_if(kCheckpointNames,
                                           [&](const char* name) { return Exists(folder / name); });
  if (found == kCheckpointNames.end()) return "";
  const std::string index = absl::StrCat(*found, ".index.json");
  std::error_code error;
  const bool superseded =
      fs::last_write_time(folder / index, error) > fs::last_write_time(folder / *found, error) &&
      OpenCheckpointFiles(folder / index).ok();
  return superseded ? index : *found;
}

}  // namespace torchd
