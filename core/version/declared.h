// Makes a method look as if it had the inputs and outputs that its config declares.
#pragma once

#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/config/model_config.h"
#include "core/module/signature.h"
#include "core/module/value.h"

namespace torchd {

// Marks a run whose outputs lack a declared output, or give it another dtype.
inline constexpr StatusTag kDeclaredMismatch("torchd/declared-mismatch");

// The renaming happens inside a run, so the rest of the engine sees only the declared names. Two
// versions can therefore name their arguments differently and still be tried on the same request.
// Immutable.
class DeclaredBinding {
 public:
  // Matches the declared values to the method's by Triton's rules, and puts them in `signature` in
  // place of the method's own.
  static absl::StatusOr<DeclaredBinding> Create(const DeclaredValues& declared,
                                                Signature& signature);

  bool empty() const { return inputs_.empty() && outputs_.empty(); }

  // Both may throw. An output that is not declared is dropped.
  Values ToModule(Values inputs) const;
  absl::StatusOr<Values> FromModule(Values outputs) const;

 private:
  struct Bound {
    DeclaredValue value;
    std::string module_name;
    bool is_list = false;  // the list's members are NAME.0, NAME.1, ... under either name
  };

  static absl::StatusOr<std::vector<Bound>> Bind(std::string_view what,
                                                 const std::vector<DeclaredValue>& values,
                                                 std::vector<ValueSpec>& specs);

  std::vector<Bound> inputs_;
  std::vector<Bound> outputs_;
};

}  // namespace torchd
