#include "server/check/trial_load.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

#include "core/base/cgroup.h"
#include "core/base/text.h"
#include "core/serving/registry.h"
#include "core/store/local_store.h"
#include "server/check/scratch.h"
#include "server/repository/folder_sync.h"
#include "server/repository/model_folder.h"

namespace torchd {

absl::StatusOr<Verdict> TryModel(const ModelLocation& location) {
  Verdict verdict;
  if (const absl::Status named = CheckModelName(location.name); !named.ok()) {
    verdict.problem = named.message();
    return verdict;
  }
  const ScratchFolder scratch;
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Store> store, OpenLocalStore(scratch.path()));
  Registry registry(*store, {.workers = {.workers = 1, .threads_per_worker = UsableCpus()}});
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry.FindOrAdd(location.name));
  const absl::StatusOr<FolderContents> contents = ModelFolder(location).Read(/*asked=*/false);
  // A failure is reported in the model status.
  FolderSync(*model, FolderRole::kEdits).Sync(contents).IgnoreError();
  if (contents.ok()) verdict.notes = contents->notes;

  const std::shared_ptr<const ModelStatus> status = model->status();
  verdict.problem = status->problem;
  for (const int64_t number : status->manifest.versions) {
    const std::shared_ptr<LiveVersion> live = status->Resident(number);
    if (live == nullptr) continue;
    const Version& version = live->version;
    verdict.versions.push_back(
        absl::StrCat("version ", number, ": ", Describe(version.interface.signatures()[0])));
    verdict.is_doubtful = verdict.is_doubtful ||
                          (!version.zeros_result.ok() && !version.config->declared.inputs.empty());
    for (const auto& notes : {version.Warnings(), version.record.fit.notes}) {
      for (const std::string& note : notes) {
        if (std::ranges::count(verdict.notes, note) == 0) verdict.notes.push_back(note);
      }
    }
  }
  return verdict;
}

std::string Indented(std::string_view lines, size_t spaces) {
  std::string text;
  for (const std::string_view line : absl::StrSplit(lines, '\n'))
    absl::StrAppend(&text, std::string(spaces, ' '), Printable(line), "\n");
  return text;
}

}  // namespace torchd
