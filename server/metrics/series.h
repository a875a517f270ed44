// Counters and histograms that take no lock, so that no request waits for a scrape.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "prometheus/metric_family.h"

namespace torchd {

using Families = std::vector<prometheus::MetricFamily>;
using Labels = std::vector<prometheus::ClientMetric::Label>;

// Adds a series to the family `name`. A series with buckets is a histogram, a name that ends in
// _total is a counter, and any other is a gauge.
void Add(Families& families, const std::string& name, const char* help,
         prometheus::ClientMetric series, Labels labels);

template <typename Number>
  requires std::is_arithmetic_v<Number>
void Add(Families& families, const std::string& name, const char* help, Number value,
         Labels labels = {}) {
  const auto number = static_cast<double>(value);
  Add(families, name, help, {.counter = {number}, .gauge = {number}}, std::move(labels));
}

// Thread-safe.
class CounterSeries {
 public:
  void Increment() { count_.fetch_add(1, std::memory_order_relaxed); }
  uint64_t count() const { return count_.load(std::memory_order_relaxed); }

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
