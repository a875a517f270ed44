// How far a model has followed its source, and whether a checkpoint would take it further.

#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "core/base/status.h"
#include "core/serving/model.h"
#include "server/folder/contents.h"

namespace torchd {

// True for "checkpoint-500" and "epoch3.pt", and false for "resnet50". Also false for "tmp..."
// names, which trainers use while they fill a folder.
bool IsNamedLikeStep(const std::filesystem::path& path);

// A trainer's checkpoints are in natural order. Its final weights lie in the folder that holds the
// checkpoints, and come after them all.
bool IsEarlier(const std::string& path, const std::string& other);

// These tell an operator why the checkpoint at `path` was passed over.
std::string NotAStep(const std::string& path);
std::string NewerButEarlier(const std::string& path, const Followed& last);

// For a checkpoint that came with the model's folder.

// Whether the folder's checkpoint is one that the model should take. Notes in `manifest` that the
// checkpoint has been seen. A checkpoint that has gone is no change, since many savers delete the
// old file before they write the new one.
bool NoteCheckpoint(const FolderContents& contents, const VersionFiles& files, Manifest& manifest);

// For a source in a bucket, which every member of a fleet may be watching.

enum class Novelty : uint8_t { kNew, kRefused, kOld };
Novelty NoveltyOf(const Followed& offered, const ModelStatus& status);

// Makes the checkpoint the next version, unless it is no longer new. If it is refused, stores the
// refusal so that no member tries it again, and returns OK. Unless `is_newest`, the stored refusal
// of the source's newest checkpoint is kept.
absl::Status TakeCheckpoint(Model& model, const Followed& offered,
                            std::span<const ModelFile> checkpoint,
                            std::span<const ModelFile> assets,
                            const absl::StatusOr<std::string>& description, bool is_newest);

// For when the refused checkpoint has gone. Does nothing if the model has moved on since `seen`.
absl::Status ForgetRefusal(Model& model, const Followed& seen);

}  // namespace torchd
