// The tasks that a version has, from its assets and from what its module answers.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/memo.h"
#include "core/base/status.h"
#include "core/module/padding.h"
#include "core/processing/task.h"

namespace torchd {

// Immutable once it is made.
struct Processing {
  // Runs the module's default method. Inputs and outputs have their public names.
  using RunModule = std::function<absl::StatusOr<Values>(Values inputs)>;

  // `assets` are the files' contents by name, and `module` is the default method as clients see it.
  // Runs the module on a made-up text or image, to see what its outputs allow. Files that cannot be
  // used become `problems`; only a lack of memory or time is an error.
  static absl::StatusOr<std::shared_ptr<const Processing>> Create(
      std::map<std::string, std::string> assets, const Signature& module, const Padding& padding,
      Memo& memo, const RunModule& run);

  static bool IsNameOfTask(std::string_view method);

  // Completes "it has no method ... because".
  std::string WhyMissing() const;

  std::vector<Task> tasks;  // the one that the model was made for is first
  // What is wrong with the assets, or is beyond torchd.
  std::vector<std::string> problems;
  // Why there are no more tasks, where nothing is wrong.
  std::vector<std::string> limits;
};

}  // namespace torchd
