#include "core/loading/base_weights.h"

#include <utility>

#include "absl/strings/str_cat.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/checkpoint/choice.h"
#include "core/checkpoint/declared_ties.h"
#include "core/checkpoint/open.h"
#include "core/checkpoint/weights.h"
#include "core/store/extents.h"

namespace torchd {
namespace {

// Blobs never change, so the place of a tensor's bytes says what they are.
void NoteIdentities(BaseWeights& weights) {
  absl::flat_hash_map<std::string_view, const StoredTensor*> by_name;
  for (const StoredTensor& tensor : weights.stored.dict.tensors) by_name[tensor.name] = &tensor;
  for (const StoredTensor& tensor : weights.fitted.tensors) {
    const StoredTensor& original = *by_name.at(weights.stored.fit.sources.at(tensor.name));
    if (const std::string place = PlaceOf(*original.data); !place.empty())
      weights.identities[tensor.data] = absl::StrCat(place, " ", Name(original.type.dtype));
  }
}

// A module that has no state dict, such as a quantized one, may still have tensors.
absl::StatusOr<BaseWeights> FixedWeights(const LoadedModule& own) {
  StateDict typed;
  for (const TensorSpec& tensor : own.module->state_spec().tensors)
    typed[tensor.name] = own.own_weights.at(tensor.name);
  BaseWeights weights;
  ABSL_ASSIGN_OR_RETURN(weights.fitted, ContentsOf(typed));
  return weights;
}

}  // namespace

std::vector<WeightSource> BaseWeights::TakeSources() {
  std::vector<WeightSource> sources;
  for (const StoredTensor& tensor : fitted.tensors) {
    WeightSource& source = sources.emplace_back(WeightSource{tensor});
    if (const auto known = identities.find(tensor.data); known != identities.end())
      source.identity = absl::StrCat(known->second, " ", Describe(tensor.type), " ", tensor.kind);
    if (const auto known = loaded.find(tensor.data); known != loaded.end())
      source.loaded = known->second;
  }
  loaded.clear();
  return sources;
}

absl::StatusOr<BaseWeights> OpenBaseWeights(const VersionFiles& files, const Draft& draft,
                                            const Version& version, LoadedModule own) {
  const StateSpec& spec = version.module->state_spec();
  const std::vector<StoredFile>& checkpoint = draft.record.checkpoint;
  if (checkpoint.empty() && spec.needs_checkpoint) {
    return InvalidArgument(
        "the module has no weights of its own; put a model.safetensors beside its config.json");
  }
  BaseWeights weights;
  if (own.module != nullptr && !spec.fixed_reason.empty()) {
    ABSL_ASSIGN_OR_RETURN(weights, FixedWeights(own));
  } else {
    ABSL_ASSIGN_OR_RETURN(weights.stored, own.module != nullptr
                                              ? files.OpenOwnWeights(draft, own)
                                              : files.OpenWeights(draft, version.module.get()));
    ABSL_ASSIGN_OR_RETURN(weights.fitted,
                          Fitted(weights.stored.spec, weights.stored.fit, weights.stored.dict));
    NoteIdentities(weights);
  }
  if (!checkpoint.empty()) {
    ABSL_RETURN_IF_ERROR(
        Annotate(MergeDeclaredTies(spec, version.config->checkpoint, weights.fitted),
                 Printable(checkpoint[0].name)));
  } else if (own.module != nullptr) {
    for (const StoredTensor& tensor : weights.fitted.tensors)
      weights.loaded[tensor.data] = own.own_weights.at(tensor.name);
  }
  return weights;
}

absl::StatusOr<BaseWeights> OpenOneFile(const NamedBytes& file, const StateSpec& spec,
                                        FitOptions options) {
  options.partial = true;
  BaseWeights weights;
  StoredWeights& stored = weights.stored;
  ABSL_ASSIGN_OR_RETURN(const Contents contents, OpenCheckpoint({&file, 1}));
  ABSL_ASSIGN_OR_RETURN(stored.spec, WithDeclaredTies(spec, options));
  ABSL_ASSIGN_OR_RETURN(stored.fit, FitCheckpoint(stored.spec, contents, options));
  ABSL_ASSIGN_OR_RETURN(stored.dict, DictFor(stored.spec, contents, stored.fit));
  ABSL_ASSIGN_OR_RETURN(weights.fitted, Fitted(stored.spec, stored.fit, stored.dict));
  NoteIdentities(weights);
  return weights;
}

}  // namespace torchd
