// The changes that people ask for. Each only plans; Committer carries the plan out.

#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/serving/change.h"

namespace torchd {

struct PushOptions {
  bool automatic = false;  // a trainer's push, which is only staged while the model is held
  bool stage = false;
  std::vector<std::string> labels;
  FitOptions fit;    // only `key`, `ignore`, `partial` and the `allow_` members count
  int64_t base = 0;  // the version under a partial push or an adapter; 0 for the current version
  std::string description;                // from the checkpoint's folder; see CheckDescription
  std::vector<ModelFile> assets;          // from that folder too
  std::shared_ptr<HeadStart> head_start;  // may be null
};

namespace changes {

// New weights for the current module and config. REQUIRES: the arguments outlive the result.
Change Push(std::span<const ModelFile> checkpoint, const PushOptions& push);
// A version that takes nothing from an earlier one. REQUIRES: the arguments outlive the result.
Change Create(const VersionParts& parts, const PushOptions& push);

Change Activate(int64_t number);
// Makes the previous version current again, and holds the model. See also Model::Rollback.
Change Rollback();
// Ends a hold, and activates the newest version that the hold staged.
Change Resume();

// Version 0 removes the label, and 0 percent ends the canary or the shadow.
Change Label(const std::string& label, int64_t number);
Change Canary(const Share& share);
Change Shadow(const Share& share);

Change Unload();
// Removes every version. Their numbers are not used again.
Change Delete();

}  // namespace changes

}  // namespace torchd
