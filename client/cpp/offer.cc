#include "client/cpp/offer.h"

#include <sys/stat.h>

#include <algorithm>
#include <string>
#include <system_error>
#include <utility>

#include "core/base/text.h"
#include "core/format/finished_file.h"

namespace torchd::client {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<SharedBytes> OpenToSend(const fs::path& path, bool allow_sparse) {
  ABSL_ASSIGN_OR_RETURN(SharedBytes file, OpenUnchangingFile(path));
  if (allow_sparse || !HasHoles(path)) return file;
  return FailedPrecondition(
      "part of ", Quote(path.native()),
      " has not been written; if it is sparse on purpose, push it with --allow-sparse");
}

// Whether the file could be a shard index or a part of a model folder.
bool MayStandForFolder(const std::string& name, const ByteSource& file) {
  const std::string stem = name.substr(0, name.find('.'));
  return stem == "model" || stem == "pytorch_model" || stem == "weights" || stem == "config" ||
         stem == "adapter_model" || LooksLikeIndex(file);
}

// The daemon may see nothing that is outside the folder, or hidden, but for one kind of index.
bool IsOffered(const std::string& name) {
  if (name == kDistributedIndex) return true;
  return CheckRelativeName(name).ok() && std::ranges::none_of(fs::path(name), [](const auto& part) {
           return part != "." && part.native().starts_with('.');
         });
}

absl::Status Describe(const fs::path& path, uint64_t head_size, bool allow_sparse,
                      v1::ChooseFilesRequest::Entry& entry) {
  struct stat status{};
  entry.set_exists(lstat(path.c_str(), &status) == 0);
  if (stat(path.c_str(), &status) != 0) return absl::OkStatus();
  entry.set_modified_ns(absl::ToUnixNanos(absl::TimeFromTimespec(status.st_mtim)));
  for (const std::string& name : LocalDisk().NamesIn(path)) {
    if (!name.starts_with('.')) entry.add_names(IsUtf8(name) ? name : Printable(name));
  }
  if (!S_ISREG(status.st_mode)) return absl::OkStatus();
  entry.set_size(status.st_size);
  if (head_size == 0) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const SharedBytes file, OpenToSend(path, allow_sparse));
  entry.mutable_head()->resize(std::min(head_size, file->size()));
  return file->ReadAt(0, *entry.mutable_head());
}

}  // namespace

absl::StatusOr<Chosen> OfferFiles(
    const fs::path& path, bool allow_sparse, v1::ChooseFilesRequest request,
    absl::FunctionRef<absl::StatusOr<v1::ChooseFilesResponse>(const v1::ChooseFilesRequest&)> ask) {
  std::error_code error;
  const std::string file = fs::is_directory(path, error) ? "" : path.filename();
  const fs::path folder = file.empty() ? path : path.parent_path();
  if (!fs::is_directory(path, error)) {
    ABSL_ASSIGN_OR_RETURN(SharedBytes bytes, OpenToSend(path, allow_sparse));
    const char* module = path.extension() == ".pt2" ? "model.pt2" : "model.pt";
    if (Printable(file) != file || !MayStandForFolder(file, *bytes))
      return Chosen{{{request.whole_model() ? module : file, std::move(bytes)}}};
  }
  request.set_folder(Printable(folder.native()));
  request.set_file(file);
  const auto path_of = [&](const std::string& name) -> absl::StatusOr<fs::path> {
    if (name == file || IsOffered(name)) return folder / name;
    return InvalidArgument(Quote(name), " is hidden, or outside the folder");
  };
  Chosen chosen;
  do {
    for (const auto& [name, head_size] : chosen.reply.wanted()) {
      v1::ChooseFilesRequest::Entry& entry = (*request.mutable_entries())[name] = {};
      ABSL_ASSIGN_OR_RETURN(const fs::path wanted, path_of(name));
      ABSL_RETURN_IF_ERROR(Describe(wanted, head_size, allow_sparse, entry));
    }
    absl::StatusOr<v1::ChooseFilesResponse> reply = ask(request);
    if (absl::IsUnimplemented(reply.status()))
      return Annotate(reply.status(), "torchd is older than this client");
    ABSL_ASSIGN_OR_RETURN(chosen.reply, std::move(reply));
  } while (!chosen.reply.wanted().empty());
  for (const v1::ChooseFilesResponse::File& next : chosen.reply.files()) {
    ABSL_ASSIGN_OR_RETURN(const fs::path sent, path_of(next.path()));
    ABSL_ASSIGN_OR_RETURN(SharedBytes bytes, OpenToSend(sent, allow_sparse));
    chosen.files.push_back({next.name(), std::move(bytes)});
  }
  return chosen;
}

}  // namespace torchd::client
