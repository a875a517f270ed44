#include "core/loading/early_weights.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"

#include "core/loading/base_weights.h"
#include "core/tensor/buffer_pool.h"
#include "core/tensor/errors.h"
#include "core/tensor/prefault.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

// Compares only a few bytes from the middle, as a wrong guess costs nothing but time.
bool LookAlike(const ByteSource& a, const ByteSource& b) {
  if (a.size() != b.size()) return false;
  std::string first(std::min<uint64_t>(a.size() / 2, 4096), ' ');
  std::string second = first;
  return a.ReadAt(a.size() / 2, first).ok() && b.ReadAt(b.size() / 2, second).ok() &&
         first == second;
}

}  // namespace

ExpectedForm::ExpectedForm(const Version& current, const FitOptions& asked)
    : current_number(current.record.number),
      weight_bytes(current.WeightBytes()),
      options(FitOptionsOf(*current.config, {.asked = asked})),
      kinds(current.interface.kinds()),
      module(current.module),
      memo(current.memo),
      // The loader takes a layer that it finds in the memo to have passed its checks.
      blueprint(current.blueprint && current.blueprint->is_exact() &&
                        current.config->precision == Precision::kFp32
                    ? current.blueprint
                    : nullptr) {}

// Packs one layer, or else loads one group.
struct EarlyWeights::Step {
  std::optional<size_t> layer;
  std::vector<size_t> groups;
  std::vector<const StoredTensor*> tensors;
};

std::vector<EarlyWeights::Step> EarlyWeights::StepsFor(const Contents& fitted,
                                                       const WeightReader& reader) const {
  const std::vector<StateLayout::Group>& groups = reader.layout().groups();
  const Blueprint* const blueprint = form_.blueprint.get();
  std::vector<Step> steps;
  for (size_t i = 0; i < groups.size(); ++i) {
    if (blueprint == nullptr || blueprint->kept_groups().contains(i))
      steps.push_back({.groups = {i}});
  }
  for (size_t i = 0; blueprint != nullptr && i < blueprint->layer_count(); ++i)
    steps.push_back({.layer = i, .groups = blueprint->GroupsOf(i)});

  absl::flat_hash_map<std::string_view, const StoredTensor*> by_name;
  for (const StoredTensor& tensor : fitted.tensors) by_name[tensor.name] = &tensor;
  for (Step& step : steps) {
    const auto add_tensors = [&](size_t group) {
      const size_t before = step.tensors.size();
      for (const StateLayout::Entry& entry : groups[group].entries) {
        if (const StoredTensor* tensor = by_name[entry.name]) step.tensors.push_back(tensor);
      }
      return step.tensors.size() > before && (!step.layer || reader.HasOwnSizes(group));
    };
    if (!std::ranges::all_of(step.groups, add_tensors)) step.tensors.clear();
  }
  std::erase_if(steps, [](const Step& step) { return step.tensors.empty(); });
  // `fitted` is in the file's order, so this sorts the steps by their last tensor to arrive.
  std::ranges::stable_sort(steps, {},
                           [](const Step& step) { return std::ranges::max(step.tensors); });
  return steps;
}

// Empty if they are damaged, or if it would take loading the module.
Contents EarlyWeights::CurrentWeights() const {
  const absl::StatusOr<Draft> current = files_.DraftFrom(form_.current_number);
  if (!current.ok() ||
      (current->record.checkpoint.empty() && !files_.KnowsOwnWeights(current->record)))
    return {};
  const absl::StatusOr<StoredWeights> stored = files_.OpenWeights(*current, form_.module.get());
  return stored.ok() ? Fitted(stored->spec, stored->fit, stored->dict).value_or(Contents())
                     : Contents();
}

absl::Status EarlyWeights::Take(const Step& step, WeightReader& reader, BufferPool& recycled) {
  uint64_t bytes = 0;
  for (const size_t group : step.groups) bytes += reader.BytesToLoad(group);
  // The upload may be slow, or refused in the end, so it leaves as much room again for requests.
  ABSL_RETURN_IF_ERROR(files_.budget().TryReserve(bytes + form_.weight_bytes).status());
  if (step.layer) {
    ABSL_ASSIGN_OR_RETURN(results_.emplace_back(),
                          form_.blueprint->FindOrPack(*step.layer, reader, recycled));
  } else {
    ABSL_ASSIGN_OR_RETURN(results_.emplace_back(), reader.Load(step.groups[0]));
  }
  return absl::OkStatus();
}

absl::Status EarlyWeights::Read(const NamedBytes& file, absl::FunctionRef<bool()> should_stop) {
  ABSL_ASSIGN_OR_RETURN(BaseWeights weights,
                        OpenOneFile(file, form_.module->state_spec(), form_.options));
  read_.push_back(
      {file.name, {form_.module->layout(), weights.TakeSources(), form_.kinds, *form_.memo}});
  WeightReader& reader = read_.back().reader;
  absl::flat_hash_map<std::string, SharedBytes> current;
  for (const StoredTensor& tensor : CurrentWeights().tensors) current[tensor.name] = tensor.data;
  const auto looks_current = [&](const StoredTensor* tensor) {
    const SharedBytes& old = current[tensor->name];
    return old != nullptr && LookAlike(*tensor->data, *old);
  };

  const NoScope no_scope;
  const c10::NoGradGuard no_grad;
  SharingGroups groups({files_.sharing_group()});  // NOLINT(misc-const-correctness): buffers join
  BufferPool recycled(Blueprint::kRecycledBytes);
  absl::Status status;
  RunInOneMapping(form_.weight_bytes, [&] {
    for (const Step& step : StepsFor(weights.fitted, reader)) {
      if (!status.ok() || should_stop()) break;
      if (!std::ranges::all_of(step.tensors, looks_current))
        status = CatchErrors([&] { return Take(step, reader, recycled); });
    }
  });
  std::ranges::copy(groups.members(), std::back_inserter(buffers_));
  return status;
}

bool EarlyWeights::HandOver(const Draft& draft, SharingGroups& groups) const {
  if (results_.empty() || !groups.Admit(buffers_)) return false;
  for (const StoredFile& stored : draft.record.checkpoint) {
    const auto file = std::ranges::find(read_, stored.name, &File::name);
    if (file == read_.end()) continue;
    const absl::StatusOr<SharedBytes> bytes = files_.stored().Open(stored, draft.blobs);
    if (!bytes.ok()) continue;
    // The same bytes get the same fit again, but now each tensor has a place in the store.
    absl::StatusOr<BaseWeights> weights =
        OpenOneFile({file->name, *bytes}, form_.module->state_spec(), form_.options);
    if (!weights.ok()) continue;
    const WeightReader placed(form_.module->layout(), weights->TakeSources(), form_.kinds,
                              *form_.memo);
    file->reader.HandOver(placed);
    if (form_.blueprint != nullptr) form_.blueprint->HandOver(file->reader, placed);
  }
  return true;
}

}  // namespace torchd
