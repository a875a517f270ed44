// A TorchScript module to look into, change, clone and save. Public; see docs/reference/library.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ATen/core/ivalue.h"
#include "absl/status/statusor.h"

#include "core/checkpoint/checkpoint.h"
#include "core/format/byte_source.h"
#include "core/module/signature.h"
#include "core/module/value.h"

namespace torchd {

// A handle: copies of it, and its children, refer to the same module. No method throws. Not
// thread-safe.
class ScriptModule {
 public:
  enum class Depth : uint8_t { kOwn, kRecursive };

  // By dotted name, in the module's order. An item with two names is listed under both.
  template <typename T>
  using Named = std::vector<std::pair<std::string, T>>;

  class Method;

  // Reads what torch.jit.save wrote, in the mode that it was saved in.
  static absl::StatusOr<ScriptModule> Load(const ByteSource& file, c10::Device device = c10::kCPU);

  // Takes what torch::jit::Module::_ivalue() or value() gives.
  static absl::StatusOr<ScriptModule> FromValue(const c10::IValue& value);
  c10::IValue value() const { return object_; }

  // A deep clone; see docs/reference/library.md. Its weights are copied when either side first
  // writes.
  absl::StatusOr<ScriptModule> Clone() const;

  // A deep clone that has `weights`, which are as for StateLayout::Bind. Only with `may_grow` can a
  // first dimension be larger.
  absl::StatusOr<ScriptModule> CloneWith(const StateDict& weights, bool may_grow = false) const;

  // "torch.nn.modules.linear.Linear"
  std::string type_name() const;

  // These apply to the children too. A frozen module has no mode, and counts as in eval mode.
  void Train(bool on = true) const;
  void Eval() const { Train(false); }
  bool is_training() const;

  // Moves every tensor that the module holds, keeping their ties. Constants in its code stay.
  absl::Status To(c10::Device device) const;

  Named<at::Tensor> Parameters(Depth depth = Depth::kRecursive) const;
  Named<at::Tensor> Buffers(Depth depth = Depth::kRecursive) const;
  Named<ScriptModule> Children(Depth depth = Depth::kOwn) const;

  // Each of these adds to this module alone: not to its clones, nor to siblings of its class. A
  // name that is taken is refused. Tensors leave their scope.
  absl::Status RegisterParameter(const std::string& name, const at::Tensor& parameter) const;
  absl::Status RegisterBuffer(const std::string& name, const at::Tensor& buffer,
                              bool persistent = true) const;
  absl::Status RegisterChild(const std::string& name, const c10::IValue& child) const;
  absl::Status AddConstant(const std::string& name, const c10::IValue& constant) const;

  std::optional<c10::IValue> FindConstant(const std::string& name) const;

  // The exported methods.
  std::vector<Method> Methods() const;
  absl::StatusOr<Method> FindMethod(std::string_view name) const;

  // A file for torch.jit.load, or for the lite interpreter, with the extra files that Load found.
  absl::StatusOr<std::string> Save() const;
  absl::StatusOr<std::string> SaveForMobile() const;

 private:
  using Object = c10::intrusive_ptr<c10::ivalue::Object>;
  using ExtraFiles = std::unordered_map<std::string, std::string>;

  explicit ScriptModule(Object object, ExtraFiles extra_files = {})
      : object_(std::move(object)), extra_files_(std::move(extra_files)) {}

  Named<at::Tensor> Tensors(Depth depth, bool parameters) const;
  absl::Status CheckNewName(const std::string& name) const;
  absl::Status RegisterTensor(const std::string& name, const at::Tensor& tensor,
                              bool is_parameter) const;
  absl::StatusOr<std::string> Write(bool for_mobile) const;

  Object object_;
  ExtraFiles extra_files_;
};

// Keeps its module alive.
class ScriptModule::Method {
 public:
  const std::string& name() const { return name_; }

  // As TorchScript writes it, without `self`.
  std::string schema() const;
  Signature signature() const;

  // Inputs and outputs are named as in docs/reference/api.md.
  absl::StatusOr<Values> Call(const Values& inputs) const;

  // The graph as text: as compiled, and as LibTorch optimises it after running a clone on `inputs`.
  std::string Graph() const;
  absl::StatusOr<std::string> OptimizedGraph(const Values& inputs) const;

 private:
  friend class ScriptModule;

  Method(Object object, std::string name) : object_(std::move(object)), name_(std::move(name)) {}

  torch::jit::Function& function() const;

  Object object_;
  std::string name_;
};

}  // namespace torchd
