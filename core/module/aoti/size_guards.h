// What a package assumes about its inputs' sizes beyond their ranges, such as a limit on a sum of
// two. PyTorch does not record that; torchd.export does. Internal to core/module/aoti.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "nlohmann/json.hpp"

#include "core/base/status.h"
#include "core/module/value.h"

namespace torchd {

// The key in a package's metadata. docs/reference/modules.md gives the format.
inline constexpr const char* kGuardsKey = "torchd.guards";

// Immutable.
class SizeGuards {
 public:
  struct Size {
    std::string input;
    size_t dimension = 0;
  };

  static absl::StatusOr<SizeGuards> Parse(std::string_view json);

  // May throw.
  absl::Status Check(const Values& inputs) const;

  // The pairs of sizes that a guard requires to be equal.
  std::vector<std::array<Size, 2>> EqualSizes() const;

 private:
  struct Guard {
    std::string text;
    nlohmann::json test;
  };

  std::vector<Guard> guards_;
};

}  // namespace torchd
