#pragma once

#include "core/serving/registry.h"
#include "server/metrics/series.h"

namespace torchd {

// Adds the metrics that are read at each scrape, so that a version's series go when it does.
void AddSnapshot(Families& families, const Registry& registry, bool ready);

}  // namespace torchd
