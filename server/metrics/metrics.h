// torchd's Prometheus metrics. docs/metrics.md lists them.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "prometheus/registry.h"

#include "core/serving/observer.h"
#include "core/serving/registry.h"

namespace torchd {

// Thread-safe. REQUIRES: it outlives its observers.
class Metrics {
 public:
  // Series are never removed, so `model` must not come from a request.
  std::shared_ptr<ModelObserver> MakeObserver(std::string_view model);

  // In Prometheus's text format.
  std::string Scrape(const Registry& registry, bool ready) const;

 private:
  prometheus::Registry series_;
};

}  // namespace torchd
