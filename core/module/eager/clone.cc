#include "core/module/eager/clone.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "torch/nn/module.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/module/eager/hollow.h"
#include "core/module/eager/snapshot.h"
#include "core/module/signature.h"
#include "core/tensor/errors.h"
#include "core/tensor/kind.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

namespace nn = torch::nn;

template <typename Module, typename Visit>
void Walk(Module& module, const std::string& path, const Visit& visit) {
  visit(module, path);
  for (const auto& child : module.named_children())
    Walk<Module>(*child.value(), ByKey(path, child.key()), visit);
}

absl::Status Unlike(std::string_view name, std::string_view problem) {
  return FailedPrecondition("the module cannot be cloned: a newly built one differs at ",
                            Quote(name), ", which ", problem);
}

absl::Status CheckSameParts(const EagerSnapshot& source, const EagerSnapshot& built) {
  const auto same = [](const EagerSnapshot::Part& a, const EagerSnapshot::Part& b) {
    return a.path == b.path && a.type == b.type && a.first_path == b.first_path;
  };
  const auto [wanted, got] = std::ranges::mismatch(source.parts, built.parts, same);
  if (wanted == source.parts.end() && got == built.parts.end()) return absl::OkStatus();
  return Unlike((wanted != source.parts.end() ? wanted : got)->path,
                "only one of them has, or has with that type, or shares with another child");
}

absl::Status Graft(const EagerSnapshot& source, const EagerSnapshot& built, TensorCloner& cloner) {
  const auto same = [](const StateLayout::Entry& a, const StateLayout::Entry& b) {
    return a.name == b.name && a.is_parameter == b.is_parameter;
  };
  const auto [wanted, got] = std::ranges::mismatch(source.state, built.state, same);
  if (wanted != source.state.end() || got != built.state.end())
    return Unlike((wanted != source.state.end() ? wanted : got)->name, "only one of them has");
  for (size_t i = 0; i < source.state.size(); ++i) {
    const auto& [name, target, is_parameter, optional] = built.state[i];
    if (!cloner.CloneInto(source.state[i].tensor, target))
      return Unlike(name, "it ties to another tensor, or shares with the source");
    if (is_parameter) MarkAsParameter(target);
  }
  return absl::OkStatus();
}

void Finalize(nn::Module& module, absl::flat_hash_set<const nn::Module*>& done) {
  if (!done.insert(&module).second) return;
  for (const std::shared_ptr<nn::Module>& child : module.children()) Finalize(*child, done);
  if (auto* finalizer = dynamic_cast<CloneFinalizer*>(&module)) finalizer->FinalizeClone();
}

}  // namespace

EagerSnapshot SnapshotOf(const nn::Module& module) {
  EagerSnapshot snapshot;
  absl::flat_hash_map<const nn::Module*, std::string> first_paths;
  Walk(module, "", [&](const nn::Module& part, const std::string& path) {
    snapshot.parts.push_back({path, part.name(), first_paths.try_emplace(&part, path).first->second,
                              part.is_training()});
    for (const bool parameters : {true, false}) {
      for (const auto& item : parameters ? part.named_parameters(false) : part.named_buffers(false))
        snapshot.state.push_back({ByKey(path, item.key()), item.value(), parameters});
    }
  });
  return snapshot;
}

absl::StatusOr<std::shared_ptr<nn::Module>> Restore(const EagerSnapshot& snapshot,
                                                    const ModuleBuilder& build,
                                                    TensorCloner& cloner) {
  const NoScope no_scope;
  const c10::InferenceMode normal_tensors(false);
  std::shared_ptr<nn::Module> clone = BuildHollow(build);
  const EagerSnapshot built = SnapshotOf(*clone);
  ABSL_RETURN_IF_ERROR(CheckSameParts(snapshot, built));
  ABSL_RETURN_IF_ERROR(Graft(snapshot, built, cloner));
  auto part = snapshot.parts.begin();
  Walk(*clone, "", [&](nn::Module& module, const std::string& /*path*/) {
    if (const bool training = (part++)->training; module.is_training() != training)
      module.train(training);
  });
  const c10::NoGradGuard no_grad;
  absl::flat_hash_set<const nn::Module*> done;
  Finalize(*clone, done);
  return clone;
}

absl::StatusOr<std::shared_ptr<nn::Module>> CloneModule(const nn::Module& source,
                                                        const ModuleBuilder& build) {
  return CatchErrors([&] {
    TensorCloner cloner;
    return Restore(SnapshotOf(source), build, cloner);
  });
}

}  // namespace torchd
