#include "core/module/state_layout.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "c10/core/DeviceGuard.h"
#include "c10/core/GradMode.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/checkpoint/weights.h"
#include "core/format/floats.h"
#include "core/module/value.h"
#include "core/tensor/convert.h"
#include "core/tensor/copy_on_write.h"
#include "core/tensor/kind.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

bool CoversStorage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

c10::Storage NewStorage(c10::Device device, size_t bytes) {
  const c10::DeviceGuard on_device(device);
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
          c10::GetAllocator(device.type()), true};
}

}  // namespace

// copy_ refuses an expanded destination, so only the first of each repeated element is written.
bool CopyInto(at::Tensor to, at::Tensor from) {
  const int64_t elements = to.numel();
  for (int64_t dim = 0; dim < to.dim(); ++dim) {
    if (to.stride(dim) != 0 || to.size(dim) <= 1) continue;
    to = to.narrow(dim, 0, 1);
    from = from.narrow(dim, 0, 1);
  }
  to.copy_(from);
  return to.numel() != elements;
}

StateLayout::StateLayout(std::vector<Entry> prototype_state, StateDict* own_weights) {
  const NoScope no_scope;
  const c10::NoGradGuard no_grad;
  TensorCloner cloner;
  absl::flat_hash_map<const c10::StorageImpl*, size_t> group_of;
  for (Entry& entry : prototype_state) {
    if (entry.is_parameter) MarkAsParameter(entry.tensor);
    // The clone also makes the storage's first lazy clone, which must not race with another.
    const at::Tensor own = cloner.Clone(entry.tensor);
    if (own_weights != nullptr) (*own_weights)[entry.name] = own;
    if (const absl::Status typed = TypeOf(entry.tensor).status(); !typed.ok()) {
      MarkFixed(
          absl::StrCat("no checkpoint can hold ", Quote(entry.name), ", as ", typed.message()));
      continue;
    }
    const c10::Storage& storage = entry.tensor.storage();
    const auto [found, is_new] = group_of.emplace(storage.unsafeGetStorageImpl(), groups_.size());
    if (is_new) groups_.push_back({.storage = storage});
    groups_[found->second].entries.push_back(std::move(entry));
  }

  if (prototype_state.empty()) MarkFixed("it has no parameters or buffers");

  for (Group& group : groups_) {
    for (const auto& [name, tensor, is_parameter, optional] : group.entries) {
      TensorSpec spec{name, *TypeOf(tensor), is_parameter, optional};
      const bool has_values = own_weights != nullptr || !is_parameter;
      spec_.needs_checkpoint |= !has_values;
      const Finiteness finiteness = has_values
                                        ? ScanFiniteness(spec.type.dtype, BytesOf(Dense(tensor)))
                                        : Finiteness::kFinite;
      spec.has_infinity = finiteness != Finiteness::kFinite;
      // A parameter may be a mask of -inf, as a CRF's transitions are.
      spec.has_diverged = finiteness == Finiteness::kHasNan ||
                          (has_values && IsNegativeVariance(name, tensor)) ||
                          (spec.has_infinity && is_parameter && !tensor.is_complex() &&
                           tensor.to(at::kFloat).isposinf().any().item<bool>());
      for (const Entry& other : group.entries) {
        if (other.name != name &&
            (CoversStorage(other.tensor) || SameLayout(other.tensor, tensor))) {
          spec.filled_by.push_back(other.name);
          if (SameLayout(other.tensor, tensor)) spec.same_as.push_back(other.name);
        }
      }
      spec_.tensors.push_back(std::move(spec));
      if (is_parameter && CoversStorage(tensor)) group.has_data = false;
    }
    if (!group.has_data) {
      c10::StorageImpl& storage = *group.storage.unsafeGetStorageImpl();
      storage.set_data_ptr_noswap(c10::DataPtr(nullptr, storage.device()));
      RedirectCopyOnWrite(storage);
    }
  }
}

void StateLayout::NoteLayers(const std::map<std::string, std::string>& classes_by_path) {
  // A subclass may compute something else, so the classes must be exactly these.
  const std::map<std::string, LinearWeight> linear = {
      {"torch.nn.modules.linear.Linear", LinearWeight::kOutputsByInputs},
      {"torch::nn::LinearImpl", LinearWeight::kOutputsByInputs},
      {"transformers.pytorch_utils.Conv1D", LinearWeight::kInputsByOutputs}};
  for (TensorSpec& tensor : spec_.tensors) {
    std::string_view path = tensor.name;
    if (!absl::ConsumeSuffix(&path, ".weight") || tensor.type.shape.size() != 2) continue;
    const auto owner = classes_by_path.find(std::string(path));
    if (owner != classes_by_path.end() && linear.contains(owner->second))
      tensor.linear = linear.at(owner->second);
  }
}

std::optional<StateLayout::Group> StateLayout::Grown(const Group& group, const StateDict& weights) {
  const at::Tensor& own = group.entries[0].tensor;
  at::Tensor larger;
  for (const Entry& entry : group.entries) {
    if (own.dim() == 0 || !SameLayout(entry.tensor, own) || !CoversStorage(own))
      return std::nullopt;
    const auto found = weights.find(entry.name);
    if (found == weights.end()) continue;
    const at::Tensor& given = found->second;
    if (given.dim() == own.dim() && given.size(0) > own.size(0) && given.dtype() == own.dtype() &&
        given.sizes().slice(1) == own.sizes().slice(1))
      larger = given.detach().to(own.device()).contiguous();
  }
  if (!larger.defined()) return std::nullopt;
  if (!CoversStorage(larger)) larger = larger.clone();
  Group grown{.storage = larger.storage(), .entries = group.entries, .has_data = false};
  for (Entry& entry : grown.entries) entry.tensor = larger;
  return grown;
}

absl::Status StateLayout::Bind(const StateDict& weights, TensorCloner& cloner,
                               bool may_grow) const {
  for (const Group& group : groups_) {
    ABSL_ASSIGN_OR_RETURN(Part part, MakePart(group, weights, may_grow));
    BindPart(group, std::move(part), cloner);
  }
  return absl::OkStatus();
}

absl::StatusOr<StateLayout::Part> StateLayout::MakePart(const Group& group,
                                                        const StateDict& weights, bool may_grow) {
  const NoScope no_scope;
  const auto is_left_out = [&](const Entry& entry) {
    return entry.optional && !weights.contains(entry.name);
  };
  if (!group.has_data && std::ranges::all_of(group.entries, is_left_out))
    return Part{NewStorage(group.storage.device(), 0), std::vector<int64_t>{0}};

  Part part;
  const std::optional<Group> grown = may_grow ? Grown(group, weights) : std::nullopt;
  ABSL_ASSIGN_OR_RETURN(part.storage, Fill(grown ? *grown : group, weights));
  if (grown) part.sizes = grown->entries[0].tensor.sizes().vec();
  for (const Entry& entry : group.entries) {
    const auto given = weights.find(entry.name);
    part.kinds.push_back(given != weights.end() ? KindOf(given->second) : Kind());
  }
  return part;
}

void StateLayout::BindPart(const Group& group, Part part, TensorCloner& cloner) {
  cloner.Substitute(group.storage, std::move(part.storage));
  for (size_t i = 0; i < group.entries.size(); ++i) {
    const at::Tensor clone = cloner.Clone(group.entries[i].tensor);
    if (part.sizes) clone.unsafeGetTensorImpl()->set_sizes_contiguous(*part.sizes);
    if (i < part.kinds.size() && part.kinds[i]) SetKind(clone, std::move(part.kinds[i]));
  }
}

absl::StatusOr<c10::Storage> StateLayout::Fill(const Group& group, const StateDict& weights) {
  std::vector<std::string> names;
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;  // the prototype's tensor, the new one
  c10::Storage storage;
  bool covered = group.has_data;
  for (const auto& [name, layout, is_parameter, optional] : group.entries) {
    const auto found = weights.find(name);
    if (found == weights.end()) continue;
    const at::Tensor& given = found->second;
    if (given.sizes() != layout.sizes() || given.dtype() != layout.dtype()) {
      return InvalidArgument(Quote(name), " is ", Describe(Value(given)), "; expected ",
                             Describe(*TypeOf(layout)));
    }
    names.push_back(name);
    pairs.emplace_back(layout, given.detach());
    if (!CoversStorage(layout)) continue;
    covered = true;
    if (!storage && SameLayout(given, layout) && CoversStorage(given)) {
      storage = ShareStorage(given.storage());
    }
  }
  if (!covered) return InvalidArgument(Quote(group.entries[0].name), " is missing");

  bool may_conflict = pairs.size() > 1;
  if (!storage) {
    storage = group.has_data ? ShareStorage(group.storage)
                             : NewStorage(group.storage.device(), group.storage.nbytes());
    for (const auto& [layout, given] : pairs)
      may_conflict |= CopyInto(ViewLike(layout, storage), given);
  }
  const auto holds = [&](const std::pair<at::Tensor, at::Tensor>& pair) {
    return BytesOf(Dense(ViewLike(pair.first, storage))) == BytesOf(Dense(pair.second));
  };
  if (may_conflict && !std::ranges::all_of(pairs, holds)) {
    return InvalidArgument(
        "the module ties the values of ", QuoteList(names),
        " together, but they differ in the checkpoint; give one of them, or make them equal");
  }
  return storage;
}

}  // namespace torchd
