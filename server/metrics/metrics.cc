#include "server/metrics/metrics.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <iterator>
#include <span>
#include <vector>

#include "prometheus/counter.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "prometheus/text_serializer.h"

#include "server/metrics/snapshot.h"

namespace torchd {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Histogram;
using Buckets = Histogram::BucketBoundaries;

constexpr size_t kStatusCodes = static_cast<size_t>(absl::StatusCode::kUnauthenticated) + 1;
constexpr std::array kSwapResults = {"success", "staged", "refused", "failed"};
constexpr std::array kShadowResults = {"compared", "mismatched", "error", "dropped"};

Buckets LatencyBuckets() {
  return {0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05,
          0.1,    0.25,    0.5,    1,     2.5,    5,     10,   30};
}

Buckets ByteBuckets() {
  return {0,      0x1p10, 0x1p13, 0x1p16, 0x1p18, 0x1p20,
          0x1p22, 0x1p24, 0x1p26, 0x1p28, 0x1p30, 0x1p32};
}

// Counts requests only: all that there is to count when they name no known model.
class RequestCounter : public ModelObserver {
 public:
  explicit RequestCounter(std::string_view model)
      : model_(model),
        requests_(CounterFamily("torchd_requests_total",
                                "Predict requests finished, by gRPC status code.")) {
    Requests(model.empty() ? absl::StatusCode::kNotFound : absl::StatusCode::kOk);
  }

  void OnRequest(absl::StatusCode code, absl::Duration /*latency*/) override {
    Requests(code).Increment();
  }

  void AddTo(std::vector<prometheus::MetricFamily>& families) const {
    for (prometheus::MetricFamily& own : series_.Collect()) {
      const auto family = std::ranges::find(families, own.name, &prometheus::MetricFamily::name);
      if (family == families.end()) {
        families.push_back(std::move(own));
      } else {
        std::ranges::move(own.metric, std::back_inserter(family->metric));
      }
    }
  }

 protected:
  Family<Counter>& CounterFamily(const char* name, const char* help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(series_);
  }

  const std::string model_;
  prometheus::Registry series_;

 private:
  // Family::Add locks and allocates, so each series is looked up once.
  Counter& Requests(absl::StatusCode code) {
    std::atomic<Counter*>& counter = by_code_[static_cast<size_t>(code)];
    if (counter == nullptr)
      counter = &requests_.Add({{"model", model_}, {"code", absl::StatusCodeToString(code)}});
    return *counter;
  }

  Family<Counter>& requests_;
  std::array<std::atomic<Counter*>, kStatusCodes> by_code_{};
};

class ModelMetrics final : public RequestCounter {
 public:
  explicit ModelMetrics(std::string_view model) : RequestCounter(model) {}

  void OnRequest(absl::StatusCode code, absl::Duration latency) override {
    RequestCounter::OnRequest(code, latency);
    latency_.Observe(absl::ToDoubleSeconds(latency));
  }

  void OnDequeue(absl::Duration wait) override { queue_time_.Observe(absl::ToDoubleSeconds(wait)); }

  void OnRun(size_t requests, size_t peak_bytes, size_t escaped_bytes) override {
    batch_size_.Observe(static_cast<double>(requests));
    peak_bytes_.Observe(static_cast<double>(peak_bytes));
    escaped_bytes_.Observe(static_cast<double>(escaped_bytes));
  }

  Latencies latencies() const {
    const prometheus::ClientMetric::Histogram seen = latency_.Collect().histogram;
    Latencies result{.count = seen.sample_count, .seconds = seen.sample_sum};
    for (const auto& bucket : seen.bucket) result.counts_up_to.push_back(bucket.cumulative_count);
    return result;
  }

  void OnModelError() override { model_errors_.Increment(); }

  void OnSwap(SwapResult result, absl::Duration duration) override {
    swaps_[static_cast<size_t>(result)]->Increment();
    swap_time_.Observe(absl::ToDoubleSeconds(duration));
  }

  void OnAutomaticRollback() override { rollbacks_.Increment(); }

  void OnShadow(ShadowResult result, absl::Duration run_time, double distance) override {
    shadows_[static_cast<size_t>(result)]->Increment();
    if (result == ShadowResult::kCompared) shadow_distance_.Observe(distance);
    if (result == ShadowResult::kCompared || result == ShadowResult::kMismatched)
      shadow_time_.Observe(absl::ToDoubleSeconds(run_time));
  }

 private:
  std::vector<Counter*> AddByResult(const char* name, const char* help,
                                    std::span<const char* const> results) {
    std::vector<Counter*> counters;
    for (const char* result : results)
      counters.push_back(&CounterFamily(name, help).Add({{"model", model_}, {"result", result}}));
    return counters;
  }

  Histogram& AddHistogram(const char* name, const char* help, const Buckets& buckets) {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(series_).Add(
        {{"model", model_}}, buckets);
  }

  Histogram& latency_ = AddHistogram("torchd_request_duration_seconds",
                                     "From a decoded request to its result.", LatencyBuckets());
  Histogram& queue_time_ =
      AddHistogram("torchd_queue_duration_seconds", "Time that a request waited for a worker.",
                   LatencyBuckets());
  Histogram& batch_size_ = AddHistogram("torchd_batch_size", "Requests in one run of the model.",
                                        {1, 2, 4, 8, 16, 32, 64, 128, 256});
  Histogram& peak_bytes_ =
      AddHistogram("torchd_scope_peak_bytes",
                   "The most tensor memory that a request or batch had at once.", ByteBuckets());
  Histogram& escaped_bytes_ =
      AddHistogram("torchd_scope_escaped_bytes",
                   "Tensor memory that outlived its request or batch.", ByteBuckets());
  Histogram& swap_time_ =
      AddHistogram("torchd_swap_duration_seconds",
                   "Time to prepare, commit and publish a swap, or to refuse it.",
                   {0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300});
  Counter& model_errors_ =
      CounterFamily("torchd_model_errors_total", "Requests that failed in the model's run.")
          .Add({{"model", model_}});
  Counter& rollbacks_ = CounterFamily("torchd_automatic_rollbacks_total",
                                      "Versions that lost their traffic by failing too often.")
                            .Add({{"model", model_}});
  const std::vector<Counter*> swaps_ = AddByResult(
      "torchd_swaps_total", "Attempts to change the version that serves, by result.", kSwapResults);
  const std::vector<Counter*> shadows_ =
      AddByResult("torchd_shadow_requests_total", "Copies of requests for a shadow, by result.",
                  kShadowResults);
  Histogram& shadow_time_ = AddHistogram("torchd_shadow_duration_seconds",
                                         "A shadow's run, without its wait.", LatencyBuckets());
  Histogram& shadow_distance_ =
      AddHistogram("torchd_shadow_distance_ratio",
                   "The norm of a shadow's answer less the live one, over the live one's norm.",
                   {0, 1e-6, 1e-5, 1e-4, 0.001, 0.01, 0.03, 0.1, 0.3, 1, 3});
};

}  // namespace

std::shared_ptr<ModelObserver> MakeObserver(std::string_view model) {
  if (model.empty()) return std::make_shared<RequestCounter>(model);
  return std::make_shared<ModelMetrics>(model);
}

std::vector<double> LatencyBounds() { return LatencyBuckets(); }

Latencies LatenciesOf(const Model& model) {
  return dynamic_cast<const ModelMetrics&>(*model.traffic().observer).latencies();
}

std::string Scrape(const Registry& registry, bool ready) {
  std::vector<prometheus::MetricFamily> families;
  dynamic_cast<const RequestCounter&>(registry.unknown_model_observer()).AddTo(families);
  for (const std::shared_ptr<Model>& model : registry.Models())
    dynamic_cast<const RequestCounter&>(*model->traffic().observer).AddTo(families);
  std::ranges::move(TakeSnapshot(registry, ready), std::back_inserter(families));
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace torchd
