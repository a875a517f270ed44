// What `hf download --local-dir` leaves in a folder. The command moves each file into place as soon
// as that file is whole, so a new tokenizer can lie beside the old weights for minutes, or for good
// if the download fails.
#pragma once

#include <span>
#include <string_view>

#include "core/base/status.h"
#include "server/folder/model_files.h"

namespace torchd {

// The subfolder with the unfinished files, and a record of each finished file's revision.
inline constexpr std::string_view kHubDownloadFolder = ".cache/huggingface/download";

// Refuses weights that a later download of another revision has not replaced. Downloading only the
// weights, or only a tokenizer, is allowed.
absl::Status CheckDownloadedTogether(ModelFiles& files, std::span<const ModelFile> checkpoint);

}  // namespace torchd
