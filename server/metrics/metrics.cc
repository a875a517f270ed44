#include "server/metrics/metrics.h"

#include <array>
#include <span>

#include "prometheus/text_serializer.h"

#include "server/metrics/series.h"
#include "server/metrics/snapshot.h"

namespace torchd {
namespace {

constexpr size_t kStatusCodes = static_cast<size_t>(absl::StatusCode::kUnauthenticated) + 1;
constexpr std::array kSwapResults = {"success", "staged", "refused", "failed"};
constexpr std::array kShadowResults = {"compared", "mismatched", "error", "dropped"};

std::vector<double> ByteBounds() {
  return {0,      0x1p10, 0x1p13, 0x1p16, 0x1p18, 0x1p20,
          0x1p22, 0x1p24, 0x1p26, 0x1p28, 0x1p30, 0x1p32};
}

// Counts requests only. Used alone for the requests that name no known model.
class RequestCounter : public ModelObserver {
 public:
  explicit RequestCounter(std::string_view model) : model_(model) {}

  void OnRequest(absl::StatusCode code, absl::Duration /*latency*/) override {
    by_code_[static_cast<size_t>(code)].Increment();
  }

  virtual void AddTo(Families& families) const {
    const auto usual = model_.empty() ? absl::StatusCode::kNotFound : absl::StatusCode::kOk;
    for (size_t i = 0; i < kStatusCodes; ++i) {
      const auto code = static_cast<absl::StatusCode>(i);
      if (by_code_[i].count() == 0 && code != usual) continue;
      Add(families, "torchd_requests_total", "Predict requests finished, by gRPC status code.",
          by_code_[i].count(), {{"code", absl::StatusCodeToString(code)}, {"model", model_}});
    }
  }

  const std::string& model() const { return model_; }

 private:
  const std::string model_;
  std::array<CounterSeries, kStatusCodes> by_code_;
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

  const HistogramSeries& latency() const { return latency_; }

  void OnModelError() override { model_errors_.Increment(); }

  void OnSwap(SwapResult result, absl::Duration duration) override {
    swaps_[static_cast<size_t>(result)].Increment();
    swap_time_.Observe(absl::ToDoubleSeconds(duration));
  }

  void OnAutomaticRollback() override { rollbacks_.Increment(); }

  void OnShadow(ShadowResult result, absl::Duration run_time, double distance) override {
    shadows_[static_cast<size_t>(result)].Increment();
    if (result == ShadowResult::kCompared) shadow_distance_.Observe(distance);
    if (result == ShadowResult::kCompared || result == ShadowResult::kMismatched)
      shadow_time_.Observe(absl::ToDoubleSeconds(run_time));
  }

  void AddTo(Families& families) const override {
    RequestCounter::AddTo(families);
    const auto add = [&](const char* name, const char* help, const auto& series) {
      Add(families, name, help, series, {{"model", model()}});
    };
    const auto add_by_result = [&](const char* name, const char* help, const auto& counters,
                                   std::span<const char* const> results) {
      for (size_t i = 0; i < results.size(); ++i)
        Add(families, name, help, counters[i].count(),
            {{"model", model()}, {"result", results[i]}});
    };
    add("torchd_request_duration_seconds", "From a decoded request to its result.",
        latency_.Collect());
    add("torchd_queue_duration_seconds", "Time that a request waited for a worker.",
        queue_time_.Collect());
    add("torchd_batch_size", "Requests in one run of the model.", batch_size_.Collect());
    add("torchd_scope_peak_bytes", "The most tensor memory that a request or batch had at once.",
        peak_bytes_.Collect());
    add("torchd_scope_escaped_bytes", "Tensor memory that outlived its request or batch.",
        escaped_bytes_.Collect());
    add("torchd_swap_duration_seconds",
        "Time to prepare, commit and publish a swap, or to refuse it.", swap_time_.Collect());
    add("torchd_model_errors_total", "Requests that failed in the model's run.",
        model_errors_.count());
    add("torchd_automatic_rollbacks_total",
        "Versions that lost their traffic by failing too often.", rollbacks_.count());
    add_by_result("torchd_swaps_total", "Attempts to change the version that serves, by result.",
                  swaps_, kSwapResults);
    add_by_result("torchd_shadow_requests_total", "Copies of requests for a shadow, by result.",
                  shadows_, kShadowResults);
    add("torchd_shadow_duration_seconds", "A shadow's run, without its wait.",
        shadow_time_.Collect());
    add("torchd_shadow_distance_ratio",
        "The norm of a shadow's answer less the live one, over the live one's norm.",
        shadow_distance_.Collect());
  }

 private:
  HistogramSeries latency_{LatencyBounds()};
  HistogramSeries queue_time_{LatencyBounds()};
  HistogramSeries batch_size_{{1, 2, 4, 8, 16, 32, 64, 128, 256}};
  HistogramSeries peak_bytes_{ByteBounds()};
  HistogramSeries escaped_bytes_{ByteBounds()};
  HistogramSeries swap_time_{{0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300}};
  HistogramSeries shadow_time_{LatencyBounds()};
  HistogramSeries shadow_distance_{{0, 1e-6, 1e-5, 1e-4, 0.001, 0.01, 0.03, 0.1, 0.3, 1, 3}};
  CounterSeries model_errors_;
  CounterSeries rollbacks_;
  std::array<CounterSeries, kSwapResults.size()> swaps_;
  std::array<CounterSeries, kShadowResults.size()> shadows_;
};

}  // namespace

std::shared_ptr<ModelObserver> MakeObserver(std::string_view model) {
  if (model.empty()) return std::make_shared<RequestCounter>(model);
  return std::make_shared<ModelMetrics>(model);
}

std::vector<double> LatencyBounds() {
  return {0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05,
          0.1,    0.25,    0.5,    1,     2.5,    5,     10,   30};
}

prometheus::ClientMetric::Histogram LatenciesOf(const Model& model) {
  return dynamic_cast<const ModelMetrics&>(*model.traffic().observer).latency().Collect().histogram;
}

std::string Scrape(const Registry& registry, bool ready) {
  Families families;
  dynamic_cast<const RequestCounter&>(registry.unknown_model_observer()).AddTo(families);
  for (const std::shared_ptr<Model>& model : registry.Models())
    dynamic_cast<const RequestCounter&>(*model->traffic().observer).AddTo(families);
  AddSnapshot(families, registry, ready);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace torchd
