#include "tests/support/scaler.h"

#include <cmath>
#include <utility>

#include "ATen/ops/full.h"
#include "ATen/ops/zeros.h"

#include "core/checkpoint/tree.h"
#include "core/format/sha256.h"
#include "core/module/eager/register.h"
#include "core/store/local_store.h"
#include "server/metrics/metrics.h"

namespace torchd::test {
namespace {

// `calls` counts the runs so far in which x had a negative element.
struct Scaler : torch::nn::Module {
  static constexpr bool kStateless = true;

  at::Tensor forward(const at::Tensor& x) const {
    at::Tensor result = (x * scale + calls) * tied_scale;
    if (x.min().item<float>() < 0) calls.add_(1);
    if (x.max().item<float>() > 100) Leaked() = x * 2;
    while (x.max().item<float>() == 50) result = result + 1;
    return result;
  }

  at::Tensor scale = register_buffer("scale", at::ones({2}));
  at::Tensor tied_scale = register_buffer("tied_scale", scale);
  at::Tensor calls = register_buffer("calls", at::zeros({}));
};
TORCHD_REGISTER_MODULE(Scaler, "x");

ModelFile CheckpointOf(float scale, Tree::Dict tensors) {
  tensors.push_back({"scale", {at::full({2}, scale)}});
  tensors.push_back({"calls", {at::zeros({})}});
  const std::string bytes = SaveTreeToBytes({std::move(tensors)}).value();
  return {"model.safetensors", Sha256Of(bytes), StringSource(bytes)};
}

}  // namespace

at::Tensor& Leaked() {
  static at::Tensor leaked;
  return leaked;
}

ScalerCall::ScalerCall(float x) {
  request = {.model = "m", .inputs = {{"x", at::full({1, 2}, x)}}};
}

const absl::StatusOr<PredictResponse>& ScalerCall::Wait() {
  done_.WaitForNotification();
  return response_;
}

float ScalerCall::Answer() {
  return Wait().value().outputs[0].tensor()->flatten()[1].item<float>();
}

void ScalerCall::Respond(absl::StatusOr<PredictResponse> response) {
  response_ = std::move(response);
  done_.Notify();  // dies if it is called twice
}

ScalerServer::ScalerServer(const std::filesystem::path& folder, std::shared_ptr<FileSystem> files,
                           int workers)
    : store(OpenLocalStore(folder, std::move(files)).value()),
      registry(*store,
               {.workers = {.workers = workers}, .make_observer = MakeObserver, .clock = &clock}),
      model(registry.FindOrAdd("m").value()) {}

absl::Status ScalerServer::Create(const ModelConfig& config) const {
  const std::string module = R"({"architecture": "Scaler"})";
  const VersionParts parts{.module_kind = "eager",
                           .module = {"config.json", Sha256Of(module), StringSource(module)},
                           .config = config};
  return model->Commit(changes::Create(parts, {})).status();
}

absl::Status ScalerServer::Push(float scale, const ChangeOptions& options,
                                const PushOptions& push) const {
  return model->Commit(changes::Push(std::array{CheckpointOf(scale, {})}, push), options).status();
}

absl::Status ScalerServer::PushWith(float scale, Tree::Dict extra) const {
  const ModelFile file = CheckpointOf(scale, std::move(extra));
  return model->Commit(changes::Push({&file, 1}, {.fit = {.ignore = {"*"}}})).status();
}

absl::Status ScalerServer::Upload(float scale) {
  const auto padding = static_cast<int64_t>(HeadStart::kSmallestFile / 2);
  const ModelFile file = CheckpointOf(scale, {{"unused", {at::full({padding}, scale)}}});
  PushOptions push{.fit = {.ignore = {"*"}}};
  push.head_start =
      registry.head_starts().TryStart(model->files(), *model->status()->current(), push.fit);
  const uint64_t size = file.bytes->size();
  if (const auto arriving = push.head_start ? push.head_start->Begin(file.name, size) : nullptr) {
    for (uint64_t end = 0; end < size; end += kChunkSize) arriving->Grow(Slice(file.bytes, 0, end));
  }
  return model->Commit(changes::Push({&file, 1}, push)).status();
}

float ScalerServer::Answer(float x) {
  ScalerCall call(x);
  registry.Predict(call);
  return call.Answer();
}

float ScalerServer::Scale() {
  return model->status()->state == ModelState::kServing ? std::sqrt(Answer(1)) : 0;
}

}  // namespace torchd::test
