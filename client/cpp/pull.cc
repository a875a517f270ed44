// The client's downloads.
#include <algorithm>
#include <ranges>
#include <system_error>
#include <utility>

#include "client/cpp/call.h"
#include "core/base/status.h"
#include "core/format/assets.h"
#include "core/format/model_layout.h"
#include "core/format/output_file.h"
#include "core/format/sha256.h"
#include "core/format/shards.h"

namespace torchd::client {
namespace {

namespace fs = std::filesystem;

// The folder whose weights a download to `path` becomes. Nullopt for a file of another name.
std::optional<fs::path> ModelFolderAt(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) return path;
  return StandsForFolder(path.filename().native()) ? std::optional(path.parent_path())
                                                   : std::nullopt;
}

// Writes the files of one download, and renames them into place only when all are complete.
class Saver {
 public:
  // `as_pushed` says that the files are the version's own, of which there may be several.
  Saver(fs::path path, bool as_pushed, bool with_assets, Progress progress)
      : path_(std::move(path)),
        as_pushed_(as_pushed),
        with_assets_(with_assets),
        progress_(std::move(progress)) {}

  template <typename Part>
  absl::Status ReadAll(grpc::ClientReader<Part>& stream) {
    for (Part part; stream.Read(&part);) {
      if (part.has_version()) pulled_.version = part.version();
      if (part.has_file()) {
        ABSL_RETURN_IF_ERROR(Begin(part.file()));
      }
      if (outputs_.empty()) continue;
      if (part.has_sha256() && part.sha256() == std::exchange(hash_, {}).Finish())
        files_.back().set_sha256(part.sha256());
      if (!part.has_data()) continue;
      hash_.Update(part.data());
      ABSL_RETURN_IF_ERROR(outputs_.back()->Append(part.data()));
      if (progress_) progress_(received_ += part.data().size(), total_);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Pulled> Commit() {
    if (files_.empty() || std::ranges::count(files_, "", &v1::FileInfo::sha256) > 0)
      return DataLoss("the download's SHA-256 is not the server's; try again");
    ABSL_RETURN_IF_ERROR(CheckNoOtherAdapter());
    // An index comes first, and must appear last.
    for (const std::unique_ptr<OutputFile>& output : std::views::reverse(outputs_))
      ABSL_RETURN_IF_ERROR(output->Commit());
    pulled_.file = files_[0];
    const auto assets = files_.end() - std::min(assets_, std::ssize(files_) - 1);
    pulled_.shards.assign(files_.begin() + 1, assets);
    pulled_.assets.assign(assets, files_.end());
    return pulled_;
  }

 private:
  // An adapter that stayed in the folder would be applied to the new weights, or in place of the
  // new adapter.
  absl::Status CheckNoOtherAdapter() const {
    std::error_code error;
    const std::optional<fs::path> found = ModelFolderAt(path_);
    if (!found) return absl::OkStatus();
    const fs::path& folder = *found;
    for (const char* name : {kAdapterConfig, kAdapterWeights[0]}) {
      const std::string old = Printable((folder / name).native());
      if (fs::exists(folder / name, error) &&
          std::ranges::count(files_, old, &v1::FileInfo::name) == 0) {
        return FailedPrecondition(
            "the folder has an adapter, which would change this version's answers; choose another "
            "folder, or remove ",
            Quote(old), " and the adapter's other files");
      }
    }
    return absl::OkStatus();
  }

  bool IsAsset(std::string_view name) const {
    return with_assets_ && !files_.empty() &&
           std::ranges::count(pulled_.version.assets(), name, &v1::FileInfo::name) > 0;
  }

  absl::StatusOr<fs::path> PlaceOf(std::string name) const {
    const bool is_sharded = as_pushed_ && pulled_.version.checkpoint_size() > 1;
    std::error_code error;
    if (!fs::is_directory(path_, error) && path_.has_filename()) {
      if (!is_sharded) return path_;
      if (path_.has_extension() || fs::exists(path_, error)) {
        return InvalidArgument(
            "version ", pulled_.version.version(), " has several files, and ",
            Quote(path_.native()),
            " is not a folder; end the path with '/', or ask for one file with --fitted");
      }
    }
    ABSL_RETURN_IF_ERROR(CheckRelativeName(name));
    if (!is_sharded && !IsAsset(name)) {
      name = fs::path(name).filename();
      if (name.ends_with(".safetensors")) name = "model.safetensors";
      // In a model folder, model.pt is the module.
      if (as_pushed_ && name == "model.pt") name = "weights.pt";
    }
    return path_ / name;
  }

  absl::Status Begin(const v1::FileInfo& file) {
    ABSL_ASSIGN_OR_RETURN(const fs::path place, PlaceOf(std::string(file.name())));
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> output, OutputFile::Create(place));
    outputs_.push_back(std::move(output));
    const bool is_asset = IsAsset(file.name());
    files_.emplace_back().set_name(Printable(place.native()));
    files_.back().set_size(file.size());
    if (is_asset) {
      ++assets_;
      total_ += file.size();
      return absl::OkStatus();
    }
    total_ = as_pushed_ && !pulled_.version.checkpoint().empty() ? 0 : file.size();
    for (const v1::FileInfo& part : pulled_.version.checkpoint())
      total_ += as_pushed_ ? part.size() : 0;
    return absl::OkStatus();
  }

  const fs::path path_;
  const bool as_pushed_;
  const bool with_assets_;
  const Progress progress_;
  Pulled pulled_;
  std::vector<std::unique_ptr<OutputFile>> outputs_;
  std::vector<v1::FileInfo> files_;  // each with its digest, once that is checked
  ptrdiff_t assets_ = 0;             // the last of `files_`
  Sha256 hash_;
  uint64_t received_ = 0;
  uint64_t total_ = 0;
};

template <typename Call, typename Part>
absl::StatusOr<Pulled> Save(Call& call, grpc::ClientReader<Part>& stream, Saver saver) {
  const absl::Status written = saver.ReadAll(stream);
  if (!written.ok()) call.context()->TryCancel();
  const absl::Status finished = call.Convert(stream.Finish());
  ABSL_RETURN_IF_ERROR(written.ok() ? finished : written);
  return saver.Commit();
}

}  // namespace

absl::StatusOr<Pulled> Client::Pull(const std::string& model, const fs::path& path,
                                    const PullOptions& options) const {
  auto request = RequestFor<v1::DownloadStateDictRequest>(model, options.version);
  request.set_fitted(options.fitted);
  request.mutable_tensors()->Assign(options.tensors.begin(), options.tensors.end());
  if (const std::optional<fs::path> folder = ModelFolderAt(path)) {
    const DescribingFiles beside = ReadDescribingFiles(*folder).value_or(DescribingFiles());
    request.mutable_files_beside()->insert(beside.begin(), beside.end());
  }
  if (std::error_code error;
      options.tensors.empty() && (fs::is_directory(path, error) || !path.has_filename())) {
    request.set_with_assets(true);
    for (const std::string& name : LocalDisk().NamesIn(path)) {
      if (!AssetGroupOf(name).empty()) request.add_names_beside(name);
    }
  }
  Call call(*this);
  return Save(call, *connection_->admin->DownloadStateDict(call.context(), request),
              Saver(path, !options.fitted && options.tensors.empty(), request.with_assets(),
                    options.progress));
}

absl::StatusOr<Pulled> Client::Export(const std::string& model, const fs::path& path,
                                      const PullOptions& options) const {
  const auto request = RequestFor<v1::ExportModuleRequest>(model, options.version);
  Call call(*this);
  return Save(call, *connection_->admin->ExportModule(call.context(), request),
              Saver(path, /*as_pushed=*/false, /*with_assets=*/false, options.progress));
}

}  // namespace torchd::client
