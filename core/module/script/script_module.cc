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
#include "core/module/script/binding.h"
#include "core/module/script/object_clone.h"
#include "core/module/state_layout.h"
#include "core/tensor/errors.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

using c10::IValue;

class ScriptReplica final : public Replica {
 public:
  ScriptReplica(IValue root, const TensorCloner& tensors, const ObjectCloner& objects)
      : root_(std::move(root)),
        methods_(root_.toObjectRef().type()->methods()),
        tensors_(tensors),
        objects_(objects) {}

  absl::StatusOr<Values> Run(std::string_view method, const Values& inputs) override {
    const auto found = std::ranges::find(methods_, method, &torch::jit::Function::name);
    if (found == methods_.end())
      return absl::NotFoundError(absl::StrCat("no method ", Quote(method)));
    torch::jit::Function& function = **found;
    return CatchErrors([&]() -> absl::StatusOr<Values> {
      std::vector<IValue> stack = {root_};
      ABSL_RETURN_IF_ERROR(BindArguments(function.getSchema(), inputs, stack));
      function.run(stack);
      return FlattenResult(function.getSchema(), stack.back());
    });
  }

  bool Modified() const override { return objects_.Changed() || tensors_.Written(); }

 private:
  const IValue root_;
  const std::vector<torch::jit::Function*> methods_;
  const WriteDetector tensors_;
  const ObjectWatcher objects_;
};

class PreparedScript final : public PreparedModule {
 public:
  PreparedScript(IValue master, size_t weight_bytes)
      : master_(std::move(master)), weight_bytes_(weight_bytes) {}

  absl::StatusOr<std::unique_ptr<Replica>> Clone() const override {
    return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<Replica>> {
      TensorCloner tensors;
      ObjectCloner objects(tensors);
      IValue root = objects.Clone(master_);
      return std::make_unique<ScriptReplica>(std::move(root), tensors, objects);
    });
  }

  size_t weight_bytes() const override { return weight_bytes_; }

 private:
  const IValue master_;
  const size_t weight_bytes_;
};

// A storage's first lazy clone must not race with another, so it is made before `root` is shared.
void MakeShareable(const IValue& root) {
  TensorCloner tensors;
  ObjectCloner(tensors).Clone(root);
}

class ScriptModule final : public Module {
 public:
  ScriptModule(IValue prototype, StateLayout layout, std::vector<Signature> signatures)
      : prototype_(std::move(prototype)),
        layout_(std::move(layout)),
        signatures_(std::move(signatures)) {}

  const StateSpec& state_spec() const override { return layout_.spec(); }
  const std::vector<Signature>& signatures() const override { return signatures_; }

  absl::StatusOr<std::unique_ptr<PreparedModule>> Prepare(const StateDict& weights) const override {
    return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<PreparedModule>> {
      TensorCloner tensors;
      ABSL_RETURN_IF_ERROR(layout_.Bind(weights, tensors));
      IValue master = ObjectCloner(tensors).Clone(prototype_);
      MakeShareable(master);
      return std::make_unique<PreparedScript>(std::move(master), layout_.bytes());
    });
  }

 private:
  const IValue prototype_;
  const StateLayout layout_;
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
    std::vector<Signature> signatures;
    for (const torch::jit::Function* method : type->methods()) {
      if (method->name().starts_with("__")) continue;
      const bool traced = method->name() == "forward";
      signatures.push_back(
          SignatureOf(method->getSchema(), traced ? archive.traced_inputs : std::vector<IValue>()));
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
    loaded.module =
        std::make_shared<ScriptModule>(archive.root, std::move(layout), std::move(signatures));
    return loaded;
  });
}

}  // namespace torchd
