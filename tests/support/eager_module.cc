#include "tests/support/eager_module.h"

#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "torch/nn/module.h"

#include "core/module/state_layout.h"
#include "core/tensor/errors.h"
#include "core/tensor/parameter.h"

namespace torchd::test {
namespace {

class Scaler : public torch::nn::Module {
 public:
  Scaler(const at::Tensor& scale, const at::Tensor& tied_scale, const at::Tensor& calls)
      : scale_(RegisterParameter(*this, "scale", scale)),
        tied_scale_(RegisterParameter(*this, "tied_scale", tied_scale)),
        calls_(register_buffer("calls", calls)) {}

  std::unique_ptr<Scaler> CloneWith(TensorCloner& cloner) const {
    return std::make_unique<Scaler>(cloner.Clone(scale_), cloner.Clone(tied_scale_),
                                    cloner.Clone(calls_));
  }

  at::Tensor Forward(const at::Tensor& x) {
    at::Tensor result = (x * scale_ + calls_) * tied_scale_;
    if (x.min().item<float>() < 0) calls_.add_(1);
    if (x.max().item<float>() > 100) Leaked() = x * 2;
    return result;
  }

 private:
  at::Tensor scale_;
  at::Tensor tied_scale_;
  at::Tensor calls_;
};

class EagerReplica final : public Replica {
 public:
  EagerReplica(std::unique_ptr<Scaler> module, const TensorCloner& cloner)
      : module_(std::move(module)), writes_(cloner) {}

  absl::StatusOr<Values> Run(std::string_view /*method*/, const Values& inputs) override {
    return CatchErrors([&]() -> absl::StatusOr<Values> {
      return Values{{"output", module_->Forward(*inputs[0].tensor())}};
    });
  }

  bool Modified() const override { return writes_.Written(); }

 private:
  std::unique_ptr<Scaler> module_;
  WriteDetector writes_;
};

class PreparedEager final : public PreparedModule {
 public:
  PreparedEager(std::unique_ptr<Scaler> master, size_t bytes)
      : master_(std::move(master)), bytes_(bytes) {}

  absl::StatusOr<std::unique_ptr<Replica>> Clone() const override {
    TensorCloner cloner;
    std::unique_ptr<Scaler> clone = master_->CloneWith(cloner);
    return std::make_unique<EagerReplica>(std::move(clone), cloner);
  }

  size_t weight_bytes() const override { return bytes_; }

 private:
  std::unique_ptr<Scaler> master_;
  size_t bytes_;
};

std::vector<StateLayout::Entry> StateOf(const torch::nn::Module& module) {
  std::vector<StateLayout::Entry> state;
  for (const auto& item : module.named_parameters())
    state.push_back({item.key(), item.value(), true});
  for (const auto& item : module.named_buffers())
    state.push_back({item.key(), item.value(), false});
  return state;
}

class EagerModule final : public Module {
 public:
  EagerModule(const at::Tensor& scale, StateDict& own_weights)
      : prototype_(scale, scale, scale.new_zeros({})), layout_(StateOf(prototype_), own_weights) {}

  const StateSpec& state_spec() const override { return layout_.spec(); }
  const std::vector<Signature>& signatures() const override { return signatures_; }

  absl::StatusOr<std::unique_ptr<PreparedModule>> Prepare(const StateDict& weights) const override {
    TensorCloner cloner;
    ABSL_RETURN_IF_ERROR(layout_.Bind(weights, cloner));
    return std::make_unique<PreparedEager>(prototype_.CloneWith(cloner), layout_.bytes());
  }

 private:
  Scaler prototype_;
  StateLayout layout_;
  std::vector<Signature> signatures_ = {
      {.method = "forward", .inputs = {{.name = "x"}}, .outputs = {{.name = "output"}}}};
};

}  // namespace

at::Tensor& Leaked() {
  static at::Tensor leaked;
  return leaked;
}

absl::StatusOr<LoadedModule> LoadEagerModule(std::string_view /*kind*/,
                                             const ByteSource& /*file*/) {
  LoadedModule loaded;
  loaded.module = std::make_shared<EagerModule>(MakeParameter(at::ones({2})), loaded.own_weights);
  return loaded;
}

}  // namespace torchd::test
