#include "server/api/native/incoming_file.h"

namespace torchd {
namespace {

constexpr size_t kMaxKeptRanges = 65'536;  // any more are copied

}  // namespace

absl::Status IncomingFile::Append(std::string_view bytes) {
  if (hash_) hash_->Update(bytes);
  ABSL_RETURN_IF_ERROR(blob_->Append(bytes));
  if (blob_->size() - shown_ >= kChunkSize) ShowProgress();
  return absl::OkStatus();
}

void IncomingFile::ShowProgress() {
  if (arriving_ == nullptr) return;
  shown_ = blob_->size();
  if (auto written = blob_->Open(); written.ok()) arriving_->Grow(*std::move(written));
}

void IncomingFile::StopShowingProgress() {
  ShowProgress();
  if (arriving_ != nullptr) std::exchange(arriving_, nullptr)->Close();
}

absl::Status IncomingFile::AppendStored(const SharedBytes& range) {
  const bool is_nearly_all_new =
      !hash_ && copied_ + range->size() <= kChunkSize + (blob_->size() / 16);
  if (is_nearly_all_new || ranges_.size() == kMaxKeptRanges) {
    copied_ += range->size();
    return ForEachChunk(*range, [this](std::string_view chunk) { return Append(chunk); });
  }
  StopShowingProgress();
  if (!hash_) hash_ = blob_->TakeHash();
  ranges_.emplace_back(blob_->size(), range);
  return ForEachChunk(*range, [this](std::string_view chunk) {
    hash_->Update(chunk);
    return absl::OkStatus();
  });
}

absl::StatusOr<ModelFile> IncomingFile::Finish() {
  StopShowingProgress();
  if (!hash_) return AsModelFile(std::move(blob_));
  ABSL_ASSIGN_OR_RETURN(const SharedBytes written, blob_->Open());
  std::vector<SharedBytes> parts;
  uint64_t start = 0;
  for (auto& [end, range] : ranges_) {
    parts.insert(parts.end(), {Slice(written, start, end - start), std::move(range)});
    start = end;
  }
  parts.push_back(Slice(written, start, written->size() - start));
  // An open blob stays readable after it has been removed.
  return ModelFile{blob_->Finish().name, hash_->Finish(), Concatenate(std::move(parts))};
}

}  // namespace torchd
