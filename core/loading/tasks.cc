#include "core/loading/tasks.h"

#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/base/no_destructor.h"

namespace torchd {
namespace {

// A tokenizer's JSON takes about this many times its size while it is parsed.
constexpr uint64_t kParsedSize = 16;

}  // namespace

absl::Status LoadTasks(const VersionFiles& files, const Draft& draft, const Version* sibling,
                       Prober& prober, Version& version) {
  if (sibling != nullptr && sibling->module == version.module &&
      sibling->config == version.config &&
      sibling->record.assets_id() == draft.record.assets_id()) {
    version.interface.SetProcessing(sibling->interface.processing());
    return absl::OkStatus();
  }
  uint64_t size = 0;
  for (const StoredFile& file : draft.record.assets) size += file.size;
  ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room,
                        version.budget->Reserve(kParsedSize * size));
  std::map<std::string, std::string> assets;
  for (const StoredFile& file : draft.record.assets) {
    ABSL_ASSIGN_OR_RETURN(const SharedBytes bytes, files.stored().Open(file, draft.blobs));
    ABSL_ASSIGN_OR_RETURN(assets[file.name], ReadAll(*bytes));
  }
  // Whoever has a tokenizer's files learns nothing by sharing it, so all models do.
  static absl::NoDestructor<Memo> tokenizers;
  std::unique_ptr<Replica> replica;
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const Processing> processing,
                        Processing::Create(std::move(assets), version.interface.signatures()[0],
                                           version.padding, *tokenizers, [&](Values inputs) {
                                             return prober.Ask(version, replica, std::move(inputs));
                                           }));
  version.interface.SetProcessing(std::move(processing));
  return absl::OkStatus();
}

}  // namespace torchd
