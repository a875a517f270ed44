#include "core/loading/export.h"

#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/checkpoint/declared_ties.h"
#include "core/checkpoint/weights.h"
#include "core/loading/module_kinds.h"
#include "core/module/program/served_program.h"
#include "core/module/script/served_script.h"

namespace torchd {

absl::StatusOr<std::string> ExportVersion(const VersionFiles& files, const VersionRecord& record) {
  if (record.module_kind == kAotInductor) {
    return FailedPrecondition(
        "version ", record.number,
        " is a package, which cannot be exported; `torchctl pull` downloads its weights");
  }
  const Draft stored{.record = record};
  ABSL_ASSIGN_OR_RETURN(const auto file, files.Open(stored, record.module));
  if (record.module_kind == kEager) return ReadAll(*file);
  // The module, its new weights, and the file that is written, which grows by doubling.
  uint64_t bytes = 3 * UnpackedSize(*file);
  for (const StoredFile& part : record.checkpoint) bytes += 3 * part.size;
  ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room, files.budget().Reserve(bytes));
  const auto save = record.module_kind == kProgram ? ExportProgram : ExportScriptModule;
  if (record.weight_files().empty()) return save(*file, nullptr);

  ABSL_ASSIGN_OR_RETURN(const ModelConfig config, files.OpenConfig(stored));
  ABSL_ASSIGN_OR_RETURN(const KindHierarchy kinds, KindHierarchy::Create(config.kinds));
  StateDict weights;
  {
    ABSL_ASSIGN_OR_RETURN(const LoadedModule loaded,
                          LoadModule(record.module_kind, *file, c10::kCPU));
    ABSL_ASSIGN_OR_RETURN(const StoredWeights base,
                          record.checkpoint.empty()
                              ? files.OpenOwnWeights(stored, loaded)
                              : files.OpenWeights(stored, loaded.module.get()));
    ABSL_ASSIGN_OR_RETURN(Contents fitted, files.Merged(stored, base));
    if (!record.checkpoint.empty()) {
      ABSL_RETURN_IF_ERROR(
          MergeDeclaredTies(loaded.module->state_spec(), config.checkpoint, fitted));
    }
    ABSL_ASSIGN_OR_RETURN(weights, ReadFitted(std::move(fitted), &kinds));
  }
  return save(*file, &weights);
}

}  // namespace torchd
