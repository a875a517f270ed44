#pragma once

#include <vector>

#include "prometheus/metric_family.h"

#include "core/serving/registry.h"

namespace torchd {

// The metrics that are read at each scrape, so that a version's series go when it does.
std::vector<prometheus::MetricFamily> TakeSnapshot(const Registry& registry, bool ready);

}  // namespace torchd
