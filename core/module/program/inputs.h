// A program's inputs, and what it assumes about them. Its graph has only the branches that the
// example took, so other inputs could get a wrong answer. Internal to core/module/program.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/format/contents.h"
#include "core/module/call_spec.h"
#include "core/module/program/expression.h"
#include "core/module/program/schema.h"
#include "core/module/signature.h"
#include "core/module/value.h"

namespace torchd {

// Immutable.
class ProgramInputs {
 public:
  struct Input {
    ValueSpec spec;
    std::string placeholder;     // the graph's name for it; empty if it is a constant
    std::optional<Value> fixed;  // the value of a constant, which a request may leave out
    size_t first_size = 0;       // an index into `sizes_`
  };

  // Throws if the program has a condition that cannot be checked.
  ProgramInputs(const schema::Json& program, const CallNames& names);

  const std::vector<Input>& all() const { return inputs_; }

  // Refuses inputs that the program was not exported for.
  absl::Status Check(const Values& given) const;

  // `saved` is ProgramArchive::ReadExample. Empty if that lacks an input.
  PlainValues ExampleFrom(const Contents& saved) const;

 private:
  // A tensor's size in one dimension, or the value of an int.
  struct Size {
    size_t input;
    std::string name;  // "x.size(1)"
    int64_t example;
    std::optional<Expression> expression;  // in symbols; absent if the size is fixed
    int64_t least = std::numeric_limits<int64_t>::min();
    int64_t most = std::numeric_limits<int64_t>::max();
  };

  void AddInput(const Leaf& leaf, const schema::Json& spec, const schema::Json& graph);
  void AddSize(const std::string& name, const schema::Json& size);
  void PlanSymbols(const schema::Json& ranges);
  void AddGuards(const schema::Json& guards, const std::vector<Leaf>& by_position);
  // `values` has each of `sizes_`. Both may throw.
  absl::Status CheckSizes(std::span<const c10::Scalar> values) const;
  absl::Status CheckGuards(std::span<const c10::Scalar> values) const;

  std::vector<Input> inputs_;
  std::vector<Size> sizes_;
  std::map<std::string, size_t> symbols_;
  std::vector<std::pair<size_t, size_t>> definitions_;  // each symbol, and the size that gives it
  std::vector<Expression> guards_;                      // their variables are indices into `sizes_`
};

// The spec of a graph's input or output, from its entry in the program's signature. May throw.
ValueSpec SpecOf(const Leaf& leaf, const schema::Json& argument, const schema::Json& graph);

// The names that a program records beside its call specs. May throw.
CallNames CallNamesOf(const schema::Json& program);

inline const schema::Json& CallSpecsOf(const schema::Json& program) {
  return program.at("graph_module").at("module_call_graph").at(0).at("signature");
}

}  // namespace torchd
