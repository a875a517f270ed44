#include "core/module/script/script_module.h"

#include <algorithm>
#include <string>
#include <utility>

#include "ATen/core/class_type.h"
#include "ATen/core/function.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/format/text.h"
#include "core/module/script/archive.h"
#include "core/module/script/method.h"
#include "core/module/script/object_clone.h"
#include "core/module/state_layout.h"
#include "core/tensor/errors.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

using c10::IValue;

using Methods = std::vector<ScriptMethod>;

class ScriptReplica final : public Replica {
 public:
  ScriptReplica(IValue root, const Methods& methods, const TensorCloner& tensors,
                const ObjectCloner& objects)
      : root_(std::move(root)), methods_(methods), tensors_(tensors), objects_(objects) {}

  absl::StatusOr<Values> Run(std::string_view method, const Values& inputs) override {
    const auto found = std::ranges::find(methods_, method, &ScriptMethod::name);
    if (found == methods_.end())
      return absl::NotFoundError(absl::StrCat("no method ", Quote(method)));
    return CatchErrors([&] { return found->Call(root_, inputs); });
  }

  bool Modified() const override { return objects_.Changed() || tensors_.Written(); }

 private:
  const IValue root_;
  const Methods& methods_;
  const WriteDetector tensors_;
  const ObjectWatcher objects_;
};

class PreparedScript final : public PreparedModule {
 public:
  PreparedScript(IValue master, const Methods& methods, size_t weight_bytes)
      : master_(std::move(master)), methods_(methods), weight_bytes_(weight_bytes) {}

  absl::StatusOr<std::unique_ptr<Replica>> Clone() const override {
    return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<Replica>> {
      TensorCloner tensors;
      ObjectCloner objects(tensors);
      IValue root = objects.Clone(master_);
      return std::make_unique<ScriptReplica>(std::move(root), methods_, tensors, objects);
    });
  }

  size_t weight_bytes() const override { return weight_bytes_; }

 private:
  const IValue master_;
  const Methods& methods_;
  const size_t weight_bytes_;
};

// A storage's first lazy clone must not race with another, so it is made before `root` is shared.
void MakeShareable(const IValue& root) {
  TensorCloner tensors;
  ObjectCloner(tensors).Clone(root);
}

class ScriptModule final : public Module {
 public:
  ScriptModule(IValue prototype, StateLayout layout, Methods methods,
               std::vector<Signature> signatures)
      : prototype_(std::move(prototype)),
        layout_(std::move(layout)),
        methods_(std::move(methods)),
        signatures_(std::move(signatures)) {}

  const StateSpec& state_spec() const override { return layout_.spec(); }
  const std::vector<Signature>& signatures() const override { return signatures_; }

  absl::StatusOr<std::unique_ptr<PreparedModule>> Prepare(const StateDict& weights) const override {
    return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<PreparedModule>> {
      TensorCloner tensors;
      ABSL_RETURN_IF_ERROR(layout_.Bind(weights, tensors));
      IValue master = ObjectCloner(tensors).Clone(prototype_);
      MakeShareable(master);
      return std::make_unique<PreparedScript>(std::move(master), methods_, layout_.bytes());
    });
  }

 private:
  const IValue prototype_;
  const StateLayout layout_;
  const Methods methods_;
  const std::vector<Signature> signatures_;
};

struct State {
  std::vector<StateLayout::Entry> entries;
  std::string packed;  // the name of an attribute whose weights only C++ can see
};

void CollectState(const c10::ivalue::Object& object, const std::string& prefix, State& state) {
  const c10::ClassTypePtr type = object.type();
  for (size_t slot = 0; slot < object.slots().size(); ++slot) {
    const IValue& value = object.getSlot(slot);
    const std::string name = prefix + type->getAttributeName(slot);
    if (value.isTensor() && value.toTensor().defined() &&
        (type->is_parameter(slot) || type->is_buffer(slot))) {
      state.entries.push_back({name, value.toTensor(), type->is_parameter(slot)});
    } else if (value.isModule()) {
      CollectState(value.toObjectRef(), name + ".", state);
    } else if (IsCustomClass(value)) {
      state.packed = name;
    }
  }
}

}  // namespace

absl::StatusOr<LoadedModule> LoadScriptModule(const ByteSource& file) {
  const NoScope no_scope;
  ABSL_ASSIGN_OR_RETURN(const ScriptArchive archive, ReadScriptArchive(file));
  return CatchErrors([&]() -> absl::StatusOr<LoadedModule> {
    const c10::ClassTypePtr type = archive.root->type();
    Methods methods;
    std::vector<Signature> signatures;
    for (torch::jit::Function* function : type->methods()) {
      const std::string& name = function->name();
      if (name.starts_with("__")) continue;
      methods.emplace_back(*type, *function,
                           std::ranges::count(archive.differentiating_methods, name) > 0);
      signatures.push_back(methods.back().Describe(name == "forward" ? archive.traced_inputs
                                                                     : std::vector<IValue>()));
    }

    State state;
    CollectState(*archive.root, "", state);
    MakeShareable(archive.root);
    LoadedModule loaded;
    StateLayout layout(std::move(state.entries), loaded.own_weights);
    if (!state.packed.empty()) {
      layout.MarkFixed(
          absl::StrCat(Quote(state.packed), " holds packed weights, as quantized modules do"));
    } else if (!type->hasAttribute("training")) {
      layout.MarkFixed("it is frozen, so its weights are constants in its code");
    } else if (loaded.own_weights.empty()) {
      layout.MarkFixed("it has no parameters or buffers");
    }
    loaded.module = std::make_shared<ScriptModule>(archive.root, std::move(layout),
                                                   std::move(methods), std::move(signatures));
    return loaded;
  });
}

}  // namespace torchd
