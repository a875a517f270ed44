// Translates a program's graph into TorchScript's. Internal to core/module/program.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "torch/csrc/jit/ir/ir.h"

#include "core/module/program/operator_calls.h"
#include "core/module/program/schema.h"

namespace torchd {

// Its methods throw at what they cannot translate.
class Translation {
 public:
  using Scope = std::map<std::string, torch::jit::Value*, std::less<>>;

  // What was on the device `from` when the program was exported is put on `to`.
  Translation(torch::jit::Graph& graph, c10::Device from, c10::Device to)
      : graph_(graph), from_(from), to_(to) {}

  // Adds the nodes of `program` at the graph's insertion point, and returns its outputs. `scope`
  // has its inputs.
  std::vector<torch::jit::Value*> Insert(const schema::Json& program, Scope scope);

  // The class of each module that ran, by its path.
  const std::map<std::string, std::string>& classes() const { return classes_; }
  // The weights that are used outside a call of the module that has them.
  const std::set<std::string>& stray_weights() const { return stray_weights_; }

 private:
  using Values = std::vector<torch::jit::Value*>;
  struct Autocast {
    at::ScalarType dtype;
    bool is_on;
  };

  void InsertNode(const schema::Json& node, Scope& scope);
  Values InsertHigherOrder(std::string_view name, const schema::Json& inputs, const Scope& scope);
  Values InsertWithEffects(const schema::Json& inputs, const Scope& scope);
  Values InsertCall(const schema::Json& function, const Values& arguments);
  Values InsertBranches(torch::jit::Value* condition, const schema::Json& if_true,
                        const schema::Json& if_false, const Values& arguments);
  Values InsertLoop(const schema::Json& condition, const schema::Json& body, const Values& carried,
                    const Values& others);
  Values InsertWithAutocast(const Values& settings, const schema::Json& function,
                            const Values& arguments);
  void Grow();
  CallArgument Read(const schema::Json& argument, const Scope& scope);
  void Define(const schema::Json& output, torch::jit::Value* value, Scope& scope);
  void NoteModules(const schema::Json& node, const std::map<std::string, CallArgument>& arguments);

  torch::jit::Graph& graph_;
  const c10::Device from_;
  const c10::Device to_;
  size_t size_ = 0;
  std::optional<Autocast> autocast_;
  std::map<std::string, std::string> classes_;
  std::set<std::string> stray_weights_;
};

}  // namespace torchd
