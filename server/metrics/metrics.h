// torchd's Prometheus metrics. docs/metrics.md lists them.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/serving/observer.h"
#include "core/serving/registry.h"

namespace torchd {

// For Registry::Options. An observer holds its model's series, so they go when the model does.
std::shared_ptr<ModelObserver> MakeObserver(std::string_view model);

// In Prometheus's text format. REQUIRES: the registry's observers came from MakeObserver.
std::string Scrape(const Registry& registry, bool ready);

}  // namespace torchd
