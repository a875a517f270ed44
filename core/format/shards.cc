#include "core/format/shards.h"

#include <sys/stat.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/base/no_destructor.h"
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

class RealDisk final : public Disk {
  std::optional<absl::Time> Modified(const fs::path& path) const override {
    struct stat status{};
    if (stat(path.c_str(), &status) == 0) return absl::TimeFromTimespec(status.st_mtim);
    std::error_code error;
    if (fs::symlink_status(path, error).type() == fs::file_type::not_found) return std::nullopt;
    return absl::InfinitePast();  // such as a broken link, which fails when it is opened
  }

  std::vector<std::string> NamesIn(const fs::path& folder) const override {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error); !error && entry != end(entry);
         entry.increment(error))
      names.push_back(entry->path().filename());
    std::ranges::sort(names);
    return names;
  }

  absl::StatusOr<SharedBytes> Open(const fs::path& path) const override { return OpenFile(path); }
};

// Empty if the file cannot be read.
std::string DescribingText(const Disk& disk, const fs::path& path) {
  const auto file = disk.Open(path);
  return file.ok() && (*file)->size() <= kMaxDescribingFileSize ? ReadAll(**file).value_or("") : "";
}

absl::StatusOr<std::vector<NamedBytes>> OpenOn(const Disk& disk, const fs::path& file) {
  return OpenWithShards(file.filename(), [&](const std::string& name) {
    return disk.Open(file.parent_path() / name);
  });
}

}  // namespace

const Disk& LocalDisk() {
  static const absl::NoDestructor<RealDisk> disk;
  return *disk;
}

bool LooksLikeIndex(const ByteSource& file) {
  const FileKind kind = GuessFileKind(file);
  return kind == FileKind::kJson || kind == FileKind::kDistributedIndex;
}

absl::StatusOr<ShardIndex> ReadShardIndex(const ByteSource& file) {
  absl::Status no_index = InvalidArgument(
      R"(the file is JSON text, but not a checkpoint's index, whose "weight_map" gives each )"
      "tensor's file");
  if (file.size() > kMaxIndexSize) return no_index;
  ShardIndex index;
  if (GuessFileKind(file) == FileKind::kDistributedIndex) {
    ABSL_ASSIGN_OR_RETURN(const auto values, ReadDistributedIndex(file));
    for (const auto& [name, value] : values) {
      for (const DistributedValue::Chunk& chunk : value.chunks) {
        ABSL_RETURN_IF_ERROR(CheckRelativeName(chunk.file));
        index.tensors.try_emplace(chunk.file);
      }
    }
    return index;
  }
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadAll(file));
  ABSL_ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  if (!json.contains("weight_map") || !json["weight_map"].is_object()) return no_index;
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
  return fs::is_directory(path, error) ? FindCheckpointIn(path, path.native(), LocalDisk()) : path;
}

absl::StatusOr<fs::path> FindCheckpointIn(const fs::path& folder, std::string_view label,
                                          const Disk& disk) {
  ABSL_ASSIGN_OR_RETURN(const std::string name, WeightsNameIn(folder, disk));
  if (!name.empty()) return folder / name;
  std::vector<std::string> files = LikelyCheckpoints(disk.NamesIn(folder));
  if (files.size() == 1) return folder / files[0];
  const auto has = [&](const char* pattern) {
    return std::ranges::any_of(disk.NamesIn(folder), [&](const std::string& each) {
      return MatchesPattern(pattern, each);
    });
  };
  if (has("zero_to_fp32.py") || has("*zero_pp_rank_*"))
    return NotFound(Quote(label),
                    " has the partitions of DeepSpeed's ZeRO; `python zero_to_fp32.py "
                    "CHECKPOINT_FOLDER OUT_FOLDER` joins them");
  if (has("pytorch_model_fsdp_0"))
    return NotFound(Quote(label),
                    " has its weights in the subfolder 'pytorch_model_fsdp_0'; give that");
  if (has("*.distcp"))
    return NotFound(Quote(label), " is a torch.distributed.checkpoint without its ",
                    kDistributedIndex, ", which is hidden and is written last");
  return NotFound(Quote(label),
                  " has no model.safetensors, pytorch_model.bin or shard index; name the ",
                  "checkpoint's file",
                  files.empty() ? ", or the folder that has an adapter's own files"
                                : ", such as one of " + QuoteList(files));
}

absl::StatusOr<std::vector<NamedBytes>> OpenCheckpointFiles(const fs::path& path) {
  ABSL_ASSIGN_OR_RETURN(const fs::path file, FindCheckpoint(path));
  return OpenOn(LocalDisk(), file);
}

std::vector<std::string> NewerCheckpointsBeside(const fs::path& used, const Disk& disk) {
  const std::optional<absl::Time> written = disk.Modified(used);
  if (written <= absl::InfinitePast()) return {};
  std::vector<std::string> names = disk.NamesIn(used.parent_path());
  const bool has_adapter = std::ranges::count(names, kAdapterConfig) > 0;
  std::erase_if(names, [&](const std::string& name) {
    return !IsNamedLikeCheckpoint(name) || name.starts_with('.') || name == "model.pt" ||
           (has_adapter && IsAdapterFile(name)) ||
           disk.Modified(used.parent_path() / name) <= written;
  });
  return names;
}

std::vector<std::string> AdapterNamesIn(const fs::path& folder, const Disk& disk) {
  return AdapterNames(
      [&](const std::string& name) { return disk.Modified(folder / name).has_value(); });
}

absl::StatusOr<std::string> WeightsNameIn(const fs::path& folder, const Disk& disk) {
  ABSL_ASSIGN_OR_RETURN(const std::string name, CheckpointNameIn(folder, disk));
  const std::vector<std::string> adapter = AdapterNamesIn(folder, disk);
  return name.empty() && !adapter.empty() ? adapter.back() : name;
}

bool StandsForFolder(std::string_view name) {
  return std::ranges::count(kCheckpointNames, name) > 0 || IsAdapterFile(name);
}

absl::StatusOr<std::string> WeightsNamedByConfig(const fs::path& folder, const Disk& disk) {
  return WeightsNamedIn(DescribingText(disk, folder / "config.json"));
}

std::vector<std::string> StepWeightsIn(const fs::path& folder, const Disk& disk) {
  return StepWeightNames(
      DescribingText(disk, folder / "modules.json"),
      [&](const std::string& name) { return disk.Modified(folder / name).has_value(); });
}

absl::StatusOr<std::string> CheckpointNameIn(const fs::path& folder, const Disk& disk) {
  ABSL_ASSIGN_OR_RETURN(std::string named, WeightsNamedByConfig(folder, disk));
  if (!named.empty()) return named;
  const std::string encoder =
      SentenceFoldersIn(DescribingText(disk, folder / "modules.json")).encoder;
  const auto* found = std::ranges::find_if(kCheckpointNames, [&](const char* name) {
    return disk.Modified(folder / encoder / name).has_value();
  });
  if (found == kCheckpointNames.end()) {
    const auto index = disk.Open(folder / kDistributedIndex);
    return index.ok() && GuessFileKind(**index) == FileKind::kDistributedIndex ? kDistributedIndex
                                                                               : "";
  }
  const std::string name = encoder + *found;
  const std::string index = name + ".index.json";
  const bool superseded = disk.Modified(folder / index) > disk.Modified(folder / name) &&
                          OpenOn(disk, folder / index).ok();
  return superseded ? index : name;
}

}  // namespace torchd
