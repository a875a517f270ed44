#include "server/metrics/snapshot.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <fstream>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/tensor/buffer_pool.h"
#include "core/tensor/counters.h"
#include "server/metrics/memory.h"

namespace torchd {
namespace {

void AddModel(Families& families, const Model& model) {
  const std::shared_ptr<const ModelStatus> status = model.status();
  const Labels labels = {{"model", model.name()}};
  Add(families, "torchd_model_ready", "1 if the model is serving.",
      status->state == ModelState::kServing, labels);
  Add(families, "torchd_model_held", "1 if a rollback holds the model.", status->manifest.held,
      labels);
  Add(families, "torchd_model_behind", "1 if this member cannot load what the bucket says.",
      status->lag.has_value(), labels);
  const Manifest& manifest = status->manifest;
  Add(families, "torchd_stored_versions", "Versions in the store.", manifest.versions.size(),
      labels);
  Add(families, "torchd_stored_bytes",
      "The stored versions' files, with shared bytes counted once.",
      model.housekeeper().stored_bytes(), labels);
  Add(families, "torchd_stored_shared_bytes", "How much more the files would take without sharing.",
      model.housekeeper().shared_bytes(), labels);
  Add(families, "torchd_canary_version", "The canary's number, or 0.", manifest.canary.version,
      labels);
  Add(families, "torchd_canary_ratio", "The canary's part of the traffic.",
      manifest.canary.percent / 100, labels);
  Add(families, "torchd_shadow_version", "The shadow's number, or 0.", manifest.shadow.version,
      labels);
  Add(families, "torchd_queue_depth", "Requests waiting for a worker.",
      model.traffic().queue.depth(), labels);
  Add(families, "torchd_open_streams", "PredictStream calls that hold a clone.",
      model.traffic().open_streams.load(), labels);
  Add(families, "torchd_scope_escaped_live_bytes",
      "Tensor memory that outlived its request and is still alive.",
      model.traffic().escaped->live_bytes.load(), labels);
  for (const std::shared_ptr<LiveVersion>& live : status->resident) {
    Labels with_version = {labels[0], {"version", absl::StrCat(live->number())}};
    Add(families, "torchd_version_requests_total", "Requests that a version in memory has run.",
        live->totals.ran.load(), with_version);
    Add(families, "torchd_version_errors_total",
        "Those of them that failed in the model's run, or gave NaN or an infinity.",
        live->totals.errors.load(), with_version);
    if (&live->version != status->current()) continue;
    Add(families, "torchd_model_version", "The current version's number.", live->number(), labels);
    Add(families, "torchd_checkpoint_age_seconds",
        "Since the current version's weights were written, or else pushed.",
        std::max(0.0,
                 absl::ToDoubleSeconds(absl::Now() - TimeIn(live->version.record.weights_time))),
        labels);
    with_version.push_back(
        {"digest",
         model.files().WithSha256(live->version.record, manifest, /*may_read=*/false).digest()});
    Add(families, "torchd_model_info", "The current version, and the SHA-256 of its weights.", 1,
        with_version);
  }
}

void AddScopes(Families& families) {
  // In ScopeEvent's order.
  constexpr std::array<std::pair<const char*, const char*>, kScopeEventCount> kEvents = {{
      {"created_in_scope", "Tensor buffers created inside a scope."},
      {"created_outside_scope", "Tensor buffers created outside any scope."},
      {"disposed_in_scope", "Tensor buffers freed while a scope owned them."},
      {"disposed_outside_scope", "Tensor buffers freed while no scope owned them."},
      {"attached", "Tensor buffers attached to a scope."},
      {"detached", "Tensor buffers detached by their scope."},
      {"escaped", "Tensor buffers still alive when their scope ended."},
  }};
  const ScopeCounters counters = TotalScopeCounters();
  for (size_t i = 0; i < kEvents.size(); ++i) {
    Add(families, absl::StrCat("torchd_scope_", kEvents[i].first, "_total"), kEvents[i].second,
        counters.counts[i]);
  }
  Add(families, "torchd_scope_live_buffers", "Tensor buffers created and not yet freed.",
      counters.live());
  Add(families, "torchd_scope_pool_bytes", "Idle buffers kept for reuse.",
      BufferPool::TotalIdleBytes());
}

void AddMemory(Families& families, const v1::GetMemoryResponse& memory) {
  Add(families, "torchd_process_resident_memory_bytes", "Resident memory.",
      memory.resident_bytes());
  for (const auto& [part, bytes] : PartsOf(memory))
    Add(families, "torchd_memory_bytes", "Resident memory, by part.", bytes, {{"part", part}});
  Add(families, "torchd_weight_shared_bytes", "The memory that sharing weights saves.",
      memory.shared_bytes());
  Add(families, "torchd_open_uploads", "Uploads that are being received or checked.",
      memory.open_uploads());
  for (const v1::GetMemoryResponse::Version& version : memory.versions()) {
    Labels labels = {{"model", std::string(version.model())},
                     {"version", absl::StrCat(version.version())}};
    Add(families, "torchd_weight_bytes", "The parameters and buffers of a version in memory.",
        version.weight_bytes(), labels);
    Add(families, "torchd_weight_added_bytes",
        "The weights in memory that no earlier version of the model has.", version.added_bytes(),
        labels);
    labels.push_back({"holder", ""});
    for (const std::string& holder : version.held_by()) {
      labels.back().value = holder;
      Add(families, "torchd_version_held", "1 for each thing that keeps a version in memory.", 1,
          labels);
    }
  }
}

void AddProcess(Families& families) {
  if (int64_t pages = 0; std::ifstream("/proc/self/statm") >> pages)
    Add(families, "torchd_process_virtual_memory_bytes", "Virtual memory.", pages * getpagesize());
  Add(families, "torchd_process_cpu_seconds_total", "User and system CPU time.",
      static_cast<double>(std::clock()) / CLOCKS_PER_SEC);
}

}  // namespace

void AddSnapshot(Families& families, const Registry& registry, bool ready) {
  Add(families, "torchd_ready", "1 if the daemon is ready for traffic.", ready);
  Add(families, "torchd_store_up", "0 while the bucket does not answer.",
      registry.store().is_reachable());
  for (const std::shared_ptr<Model>& model : registry.Models()) AddModel(families, *model);
  AddScopes(families);
  AddMemory(families, MeasureMemory(registry));
  AddProcess(families);
}

}  // namespace torchd
