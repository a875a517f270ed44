// Calls a TorchScript method as Python would. Internal to core/module/script.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ATen/core/class_type.h"
#include "ATen/core/function.h"

#include "core/base/status.h"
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
    bool forks = false;       // forks run on the calling thread, under the run's limits
    bool as_written = false;  // LibTorch must not optimise the method
  };

  // May throw.
  ScriptMethod(const c10::ClassType& owner, torch::jit::Function& function, Needs needs);

  const std::string& name() const { return function_->name(); }
  torch::jit::Function& function() const { return *function_; }

  // Whether a call runs only the function's graph, with no hooks or autograd.
  bool is_self_contained() const {
    return !needs_.autograd && pre_hooks_.empty() && hooks_.empty();
  }

  // A copy of this method that runs `graph`, with no further optimisation. May throw.
  ScriptMethod WithCode(const std::shared_ptr<torch::jit::Graph>& graph) const;

  // Each call first passes its inputs to `check`, unless that is null.
  void set_check(InputCheck check) { check_ = std::move(check); }

  // `examples` are as for SignatureOf.
  Signature Describe(const std::vector<c10::IValue>& examples) const;

  // Runs the method as written if the thread has turned LibTorch's optimiser off. May throw.
  absl::StatusOr<Values> Call(const c10::IValue& self, const Values& inputs) const;

 private:
  struct AsWritten;

  absl::StatusOr<Values> CallWithHooks(const c10::IValue& self, const Values& inputs) const;
  c10::IValue RunFunction(std::vector<c10::IValue> stack) const;

  torch::jit::Function* function_;
  Needs needs_;
  InputCheck check_;
  std::shared_ptr<AsWritten> as_written_;
  std::shared_ptr<const torch::jit::Code> own_code_;
  // Only the root module's hooks: a child's hooks are compiled into its parent's code.
  std::vector<torch::jit::Function*> pre_hooks_;
  std::vector<torch::jit::Function*> hooks_;
};

}  // namespace torchd
