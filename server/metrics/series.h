// Counters and histograms that take no lock, so that no request waits for a scrape.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "prometheus/client_metric.h"

namespace torchd {

// Thread-safe.
class CounterSeries {
 public:
  void Increment() { count_.fetch_add(1, std::memory_order_relaxed); }
  uint64_t count() const { return count_.load(std::memory_order_relaxed); }
  prometheus::ClientMetric Collect() const;

 private:
  std::atomic<uint64_t> count_ = 0;
};

// Thread-safe. A scrape may find an observation in the buckets but not yet in the sum.
class HistogramSeries {
 public:
  explicit HistogramSeries(std::vector<double> bounds);

  void Observe(double value);
  prometheus::ClientMetric Collect() const;

 private:
  const std::vector<double> bounds_;
  std::vector<CounterSeries> buckets_;  // the last is unbounded
  std::atomic<double> sum_ = 0;
};

}  // namespace torchd
