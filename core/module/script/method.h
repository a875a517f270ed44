// Calls a TorchScript method as Python would. Internal to core/module/script.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ATen/core/class_type.h"
#include "ATen/core/function.h"
#include "absl/status/statusor.h"

#include "core/module/signature.h"
#include "core/module/value.h"

namespace torch::jit {
struct Code;
struct Graph;
}  // namespace torch::jit

namespace torchd {

// Thread-safe. REQUIRES: the module's class outlives it.
class ScriptMethod {
 public:
  struct Needs {
    bool autograd = false;    // the method calls autograd itself
    bool forks = false;       // its forks then run on the calling thread, under the run's limits
    bool as_written = false;  // none of LibTorch's optimisations may touch it
  };

  // May throw.
  ScriptMethod(const c10::ClassType& owner, torch::jit::Function& function, Needs needs);

  const std::string& name() const { return function_->name(); }
  torch::jit::Function& function() const { return *function_; }

  // Whether a call is its function's code and no more.
  bool is_self_contained() const {
    return !needs_.autograd && pre_hooks_.empty() && hooks_.empty();
  }

  // The same method, but running `graph` as it is. May throw.
  ScriptMethod WithCode(const std::shared_ptr<torch::jit::Graph>& graph) const;

  // `examples` are as for SignatureOf.
  Signature Describe(const std::vector<c10::IValue>& examples) const;

  // May throw.
  absl::StatusOr<Values> Call(const c10::IValue& self, const Values& inputs) const;

 private:
  struct Unfused;

  absl::StatusOr<Values> CallWithHooks(const c10::IValue& self, const Values& inputs) const;
  c10::IValue RunFunction(std::vector<c10::IValue> stack) const;

  torch::jit::Function* function_;
  Needs needs_;
  std::shared_ptr<Unfused> unfused_;
  std::shared_ptr<const torch::jit::Code> own_code_;
  // A child's hooks are compiled into its parent's code; the root's are the caller's to run.
  std::vector<torch::jit::Function*> pre_hooks_;
  std::vector<torch::jit::Function*> hooks_;
};

}  // namespace torchd
