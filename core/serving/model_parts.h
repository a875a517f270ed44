#pragma once

#include "core/dispatch/traffic.h"
#include "core/loading/version_files.h"
#include "core/serving/census.h"
#include "core/serving/events.h"
#include "core/serving/resident_set.h"
#include "core/serving/router.h"

namespace torchd {

// What it takes to load a model's versions, publish them and report on that.
struct ModelParts {
  const VersionFiles& files;
  const ResidentSet& resident_set;
  Router& router;
  Traffic& traffic;
  Census& census;
  EventFeed& events;
};

}  // namespace torchd
