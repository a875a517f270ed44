// Asks the daemon which files a path stands for. Internal to client/cpp.
#pragma once

#include <filesystem>
#include <vector>

#include "absl/functional/function_ref.h"

#include "client/cpp/client.h"
#include "core/base/status.h"
#include "core/format/shards.h"

namespace torchd::client {

struct Chosen {
  std::vector<NamedBytes> files;  // open, under their names in the upload
  v1::ChooseFilesResponse reply;
};

// `request` gives the model and `whole_model`. `ask` makes one ChooseFiles call.
absl::StatusOr<Chosen> OfferFiles(
    const std::filesystem::path& path, bool allow_sparse, v1::ChooseFilesRequest request,
    absl::FunctionRef<absl::StatusOr<v1::ChooseFilesResponse>(const v1::ChooseFilesRequest&)> ask);

}  // namespace torchd::client
