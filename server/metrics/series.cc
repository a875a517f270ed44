#include "server/metrics/series.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace torchd {

void Add(Families& families, const std::string& name, const char* help,
         prometheus::ClientMetric series, Labels labels) {
  auto family = std::ranges::find(families, name, &prometheus::MetricFamily::name);
  if (family == families.end()) {
    using enum prometheus::MetricType;
    const auto type = !series.histogram.bucket.empty() ? Histogram
                      : name.ends_with("_total")       ? Counter
                                                       : Gauge;
    family = families.insert(family, {.name = name, .help = help, .type = type});
  }
  series.label = std::move(labels);
  family->metric.push_back(std::move(series));
}

HistogramSeries::HistogramSeries(std::vector<double> bounds)
    : bounds_(std::move(bounds)), buckets_(bounds_.size() + 1) {}

void HistogramSeries::Observe(double value) {
  buckets_[std::ranges::lower_bound(bounds_, value) - bounds_.begin()].Increment();
  if (value != 0) sum_.fetch_add(value, std::memory_order_relaxed);
}

prometheus::ClientMetric HistogramSeries::Collect() const {
  prometheus::ClientMetric metric;
  prometheus::ClientMetric::Histogram& histogram = metric.histogram;
  for (size_t i = 0; i < buckets_.size(); ++i) {
    histogram.sample_count += buckets_[i].count();
    histogram.bucket.push_back(
        {histogram.sample_count, i < bounds_.size() ? bounds_[i] : HUGE_VAL});
  }
  histogram.sample_sum = sum_.load(std::memory_order_relaxed);
  return metric;
}

}  // namespace torchd
