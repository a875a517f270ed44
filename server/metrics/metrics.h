// torchd's Prometheus metrics. docs/reference/monitoring.md lists them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/dispatch/observer.h"
#include "core/serving/registry.h"

namespace torchd {

// For Registry::Options. An observer holds its model's series, so they go when the model does.
std::shared_ptr<ModelObserver> MakeObserver(std::string_view model);

// Of all the requests that a model has finished.
struct Latencies {
  uint64_t count = 0;
  double seconds = 0;
  std::vector<uint64_t> counts_up_to;  // each of LatencyBounds, and then infinity
};

std::vector<double> LatencyBounds();

// REQUIRES: the model's observer came from MakeObserver.
Latencies LatenciesOf(const Model& model);

// In Prometheus's text format. REQUIRES: the registry's observers came from MakeObserver.
std::string Scrape(const Registry& registry, bool ready);

}  // namespace torchd
