// Makes a method look as if it had the inputs and outputs that its config declares.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/base/status_tag.h"
#include "core/config/model_config.h"
#include "core/module/signature.h"
#include "core/module/value.h"

namespace torchd {

// The run's outputs lack one that the config declares, or have another dtype.
inline constexpr StatusTag kDeclaredMismatch("torchd/declared-mismatch");

// It acts within a run, so to the rest of the engine the declared names are the module's own. Two
// versions can then name their arguments differently and still be tried on one request. Immutable.
class DeclaredBinding {
 public:
  DeclaredBinding() = default;

  // Matches them by Triton's rules, and puts them in `signature` in place of the method's own.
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
    bool is_list = false;  // so its members are NAME.0, NAME.1 under either name
  };

  static absl::StatusOr<std::vector<Bound>> Bind(std::string_view what,
                                                 const std::vector<DeclaredValue>& values,
                                                 std::vector<ValueSpec>& specs);

  std::vector<Bound> inputs_;
  std::vector<Bound> outputs_;
};

}  // namespace torchd
