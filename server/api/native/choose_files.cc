#include "server/api/native/choose_files.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/format/assets.h"
#include "core/format/model_layout.h"
#include "core/format/shards.h"
#include "server/config/config_yaml.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;
using Entry = v1::ChooseFilesRequest::Entry;

constexpr size_t kMaxEntries = 100'000;
constexpr uint64_t kMaxBytesRead = uint64_t{256} << 20U;

// The client's folder, as far as the request describes it. Paths are relative to the folder. What
// the request lacks looks absent or blank, and is added to `wanted`, so that one run of the rules
// collects many questions.
class ClientDisk final : public Disk {
 public:
  explicit ClientDisk(const v1::ChooseFilesRequest& request) : request_(request) {}

  std::optional<absl::Time> Modified(const fs::path& path) const override {
    const Entry& entry = Find(path);
    return entry.exists() ? std::optional(absl::FromUnixNanos(entry.modified_ns())) : std::nullopt;
  }

  std::vector<std::string> NamesIn(const fs::path& folder) const override {
    const std::set<std::string> names(Find(folder).names().begin(), Find(folder).names().end());
    return {names.begin(), names.end()};
  }

  absl::StatusOr<SharedBytes> Open(const fs::path& path) const override {
    if (!Find(path).has_size()) return NotFound("there is no " + Quote(path.native()));
    return std::make_shared<File>(*this, path);
  }

  mutable std::map<std::string, uint64_t> wanted;
  mutable uint64_t bytes_read = 0;

 private:
  struct File final : ByteSource {
    File(const ClientDisk& disk, const fs::path& path)
        : disk(disk), name(path), entry(disk.Find(path)) {}

    uint64_t size() const override { return entry.size(); }

    absl::Status ReadAt(uint64_t offset, std::span<char> out) const override {
      disk.bytes_read += out.size();
      if (offset > 0 || disk.bytes_read > kMaxBytesRead)
        return absl::OutOfRangeError("only the start of a client's file can be read");
      if (out.size() > entry.head().size())
        disk.wanted[name] = std::max<uint64_t>(disk.wanted[name], out.size());
      std::ranges::fill(out, '\0');
      entry.head().copy(out.data(), out.size());
      return absl::OkStatus();
    }

    const ClientDisk& disk;
    const std::string name;
    const Entry& entry;
  };

  const Entry& Find(const fs::path& path) const {
    const std::string name = path.empty() ? "." : path;
    const auto found = request_.entries().find(name);
    if (found != request_.entries().end()) return found->second;
    if (wanted.size() <= kMaxEntries) wanted.try_emplace(name, 0);
    return Entry::default_instance();
  }

  const v1::ChooseFilesRequest& request_;
};

void Choose(const std::string& path, const std::string& name, v1::ChooseFilesResponse& reply) {
  v1::ChooseFilesResponse::File& file = *reply.add_files();
  file.set_path(path);
  file.set_name(name);
}

// The names of a checkpoint's files. The client reports a file that is missing when it opens it.
absl::StatusOr<std::vector<NamedBytes>> WithShards(const ClientDisk& disk, const fs::path& folder,
                                                   const std::string& first) {
  const SharedBytes empty = StringSource("");
  size_t count = 0;
  return OpenWithShards(first, [&](const std::string& name) -> absl::StatusOr<SharedBytes> {
    if (++count > kMaxEntries) return ResourceExhausted("there are too many shards");
    return name == first ? disk.Open(folder / name).value_or(empty) : empty;
  });
}

absl::StatusOr<DescribingFiles> DescribingFilesOn(const ClientDisk& disk) {
  return ReadDescribingFiles([&](const std::string& name) -> absl::StatusOr<SharedBytes> {
    return disk.Open(name).value_or(nullptr);
  });
}

std::vector<std::string> AssetsOn(const ClientDisk& disk, const DescribingFiles& describing) {
  return AssetNames(describing,
                    [&](const std::string& name) { return disk.Modified(name).has_value(); });
}

absl::Status ChooseCheckpoint(const ClientDisk& disk, const v1::ChooseFilesRequest& request,
                              v1::ChooseFilesResponse& reply) {
  const std::string& named = request.file();
  std::vector<std::string> adapter;
  std::vector<std::string> steps;
  std::vector<std::string> assets;
  if (named.empty() || StandsForFolder(named)) {
    adapter = AdapterNamesIn("", disk);
    steps = StepWeightsIn("", disk);
    ABSL_ASSIGN_OR_RETURN(const DescribingFiles describing, DescribingFilesOn(disk));
    reply.mutable_folder_files()->insert(describing.begin(), describing.end());
    assets = AssetsOn(disk, describing);
    std::erase_if(assets, IsDescribingAsset);
  }
  ABSL_ASSIGN_OR_RETURN(const fs::path first, named.empty()
                                                  ? FindCheckpointIn("", request.folder(), disk)
                                                  : fs::path(named));
  if (adapter.empty() || !IsAdapterFile(first.native())) {
    ABSL_ASSIGN_OR_RETURN(const auto files,
                          WithShards(disk, first.parent_path(), first.filename()));
    for (const NamedBytes& file : files) Choose(first.parent_path() / file.name, file.name, reply);
    for (const std::string& name : steps) Choose(name, name, reply);
    if (!adapter.empty())
      reply.add_notes(absl::StrCat("sent ", Quote(first.native()), " and the adapter beside it"));
  } else if (std::ranges::count(kAdapterWeights, named) > 0) {
    adapter.back() = named;
  }
  for (const std::string& name : adapter) Choose(name, name, reply);
  for (const std::string& name : assets) Choose(name, name, reply);
  if (!named.empty()) return absl::OkStatus();
  if (const auto newer = NewerCheckpointsBeside(first, disk); !newer.empty()) {
    reply.add_notes(absl::StrCat("sent ", Quote(first.filename().native()),
                                 ", and passed over the newer ", QuoteList(newer)));
  }
  return absl::OkStatus();
}

absl::Status ChooseModel(const ClientDisk& disk, const v1::ChooseFilesRequest& request,
                         v1::ChooseFilesResponse& reply) {
  const std::string& named = request.file();
  // Only a module with one of the usual names stands for its folder.
  if (!named.empty() && std::ranges::count(kModuleFiles, named) == 0) {
    Choose(named, named.ends_with(".pt2") ? "model.pt2" : "model.pt", reply);
    return absl::OkStatus();
  }
  std::set<std::string> names;
  const auto add_if_present = [&](const std::string& name) {
    if (!CheckRelativeName(name).ok() || !disk.Modified(name)) return false;
    names.insert(fs::path(name).lexically_normal());
    return true;
  };
  if (std::ranges::count_if(kModuleFiles, add_if_present) == 0)
    return NotFound("there is no model.pt, model.pt2 or config.json in ", Quote(request.folder()));
  // The upload reports what is wrong with the config, or missing from the folder.
  const char* yaml = add_if_present("torchd.yaml") ? "torchd.yaml" : "torchd.yml";
  if (const auto file = disk.Open(yaml);
      add_if_present(yaml) && file.ok() && (*file)->size() <= kMaxConfigTextSize) {
    ParseConfigYaml(ReadAll(**file).value_or(""), [&](const std::string& name) {
      add_if_present(name);
      return "[]";  // which suits any dtype
    }).IgnoreError();
  }
  ABSL_ASSIGN_OR_RETURN(const DescribingFiles describing, DescribingFilesOn(disk));
  for (const auto& [name, text] : describing) add_if_present(name);
  std::ranges::for_each(AssetsOn(disk, describing), add_if_present);
  ABSL_ASSIGN_OR_RETURN(const std::string weights, CheckpointNameIn("", disk));
  if (!weights.empty()) {
    ABSL_ASSIGN_OR_RETURN(const auto files, WithShards(disk, "", weights));
    for (const NamedBytes& file : files) names.insert(file.name);
  }
  std::ranges::for_each(StepWeightsIn("", disk), add_if_present);
  std::ranges::for_each(AdapterNamesIn("", disk), add_if_present);
  for (const std::string& name : names) Choose(name, name, reply);
  return absl::OkStatus();
}

}  // namespace

absl::Status ChooseFiles(const v1::ChooseFilesRequest& request, v1::ChooseFilesResponse& reply) {
  if (!request.file().empty()) {
    ABSL_RETURN_IF_ERROR(CheckRelativeName(request.file()));
  }
  const ClientDisk disk(request);
  absl::Status chosen = request.whole_model() ? ChooseModel(disk, request, reply)
                                              : ChooseCheckpoint(disk, request, reply);
  if (request.entries().size() + disk.wanted.size() > kMaxEntries ||
      disk.bytes_read > kMaxBytesRead) {
    return ResourceExhausted("to choose a folder's files, torchd looks at no more than ",
                             kMaxEntries, " names and ", HumanBytes(kMaxBytesRead),
                             " of text; name the checkpoint's file instead");
  }
  if (disk.wanted.empty()) return chosen;
  reply.Clear();  // the choice rests on guesses
  reply.mutable_wanted()->insert(disk.wanted.begin(), disk.wanted.end());
  return absl::OkStatus();
}

}  // namespace torchd
