#include "core/serving/model_source.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/format/text.h"

namespace torchd {
namespace {

absl::StatusOr<std::unique_ptr<StagedBlob>> Copy(const SourceFile& file, Store& store) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<StagedBlob> blob, store.Stage(Printable(file.name)));
  ABSL_RETURN_IF_ERROR(
      ForEachChunk(*file.bytes, [&](std::string_view chunk) { return blob->Append(chunk); }));
  if (blob->Finish().sha256 != file.sha256) {
    return absl::UnavailableError(
        absl::StrCat(Quote(file.name), " changed while it was being read"));
  }
  return blob;
}

void DropCheckpoint(VersionRecord& record) {
  record.checkpoint.clear();
  record.fit = {};
  record.metadata.clear();
}

}  // namespace

absl::Status ApplyChangedParts(const ModelSource& source, FolderDigests& seen, Store& store,
                               Draft& draft) {
  VersionRecord& record = draft.record;
  const bool new_module = source.module.sha256 != seen.module;
  if (new_module) {
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<StagedBlob> blob, Copy(source.module, store));
    record.module_kind = source.module_kind;
    record.module = draft.blobs.emplace_back(std::move(blob))->Finish();
    record.infinite_tensors.clear();
    DropCheckpoint(record);
    seen.module = source.module.sha256;
    seen.checkpoint.clear();
  }
  if (source.checkpoint && source.checkpoint->sha256 != seen.checkpoint) {
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<StagedBlob> blob, Copy(*source.checkpoint, store));
    ApplyCheckpoint(std::move(blob), draft);
    seen.checkpoint = source.checkpoint->sha256;
  }
  if (source.config_digest != seen.config || record.config.sha256.empty()) {
    ABSL_RETURN_IF_ERROR(ApplyConfig(source.config, store, draft));
    seen.config = source.config_digest;
  }
  return absl::OkStatus();
}

absl::Status ApplyConfig(const ModelConfig& config, Store& store, Draft& draft) {
  ABSL_RETURN_IF_ERROR(Validate(config));
  std::erase_if(draft.blobs, [&](const auto& blob) {
    return blob->Finish().sha256 == draft.record.config.sha256;
  });
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<StagedBlob> blob, store.Stage("config.json"));
  ABSL_RETURN_IF_ERROR(blob->Append(ToJson(config)));
  draft.record.config = draft.blobs.emplace_back(std::move(blob))->Finish();
  return absl::OkStatus();
}

void ApplyCheckpoint(std::unique_ptr<StagedBlob> checkpoint, Draft& draft) {
  DropCheckpoint(draft.record);
  draft.record.checkpoint.push_back(draft.blobs.emplace_back(std::move(checkpoint))->Finish());
}

}  // namespace torchd
