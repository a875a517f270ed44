// torchd's Prometheus metrics. docs/reference/monitoring.md lists them.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "prometheus/client_metric.h"

#include "core/dispatch/observer.h"
#include "core/serving/registry.h"

namespace torchd {

// For Registry::Options. An observer holds its model's series, so they go when the model does.
std::shared_ptr<ModelObserver> MakeObserver(std::string_view model);

std::vector<double> LatencyBounds();

// Has a bucket for each of LatencyBounds, and then one for infinity.
// REQUIRES: the model's observer came from MakeObserver.
prometheus::ClientMetric::Histogram LatenciesOf(const Model& model);

// In Prometheus's text format. REQUIRES: the registry's observers came from MakeObserver.
std::string Scrape(const Registry& registry, bool ready);

}  // namespace torchd
