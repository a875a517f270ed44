#pragma once

#include "core/serving/version.h"

namespace torchd {

// Replaces the version's prepared module with its faster form, if that gives the same answers, and
// records the outcome. REQUIRES: the version has no replicas yet, and no other thread sees it.
void Optimize(Version& version);

}  // namespace torchd
