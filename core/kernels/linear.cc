#include "ATen/ops/linear.h"

#include <stdexcept>

#include "ATen/ops/zeros.h"

#include "core/kernels/cpu.h"
#include "core/kernels/epilogue.h"
#include "core/kernels/layer.h"
#include "core/kernels/layer_log.h"
#include "core/kernels/loan.h"
#include "core/kernels/low_rank.h"
#include "core/kernels/operators.h"
#include "core/kernels/tensors.h"
#include "core/kernels/weights.h"

namespace torchd {
namespace {

class PackedLinear final : public PackedLayer {
 public:
  PackedLinear(const LinearLayer& layer, Epilogue epilogue, Precision precision)
      : PackedLayer(precision),
        outputs_(layer.weight.size(0)),
        inputs_(layer.weight.size(1)),
        epilogue_(epilogue),
        bias_(layer.bias.defined() ? layer.bias.clone(at::MemoryFormat::Contiguous) : at::Tensor()),
        weights_(PackWeights(layer.weight.unsqueeze(1), 1, precision)) {}

  at::Tensor Run(const at::Tensor& input, const at::Tensor& residual) const override {
    CoreLoan::ReturnIfRecalled();
    if (!IsDenseFloat(input) || input.dim() == 0 || input.size(-1) != inputs_ || input.numel() == 0)
      return RunFallback(input, residual);
    LayerLog::Note(*this, input.numel() * outputs_);
    c10::DimVector sizes(input.sizes());
    sizes.back() = outputs_;
    const at::Tensor dense = Contiguous(input);
    const at::Tensor output = NewTensor(sizes);
    const int64_t rows = input.numel() / inputs_;
    const simd::Windows windows{
        .across = {
            .inputs = rows, .outputs = rows, .input_step = inputs_, .output_step = outputs_}};
    return WithEpilogue(output, bias_, epilogue_, residual, [&](const simd::Output& sums) {
      if (!Adaptation::Changes(*this)) return weights_->Multiply(FloatsOf(dense), windows, sums);
      weights_->Multiply(FloatsOf(dense), windows, {sums.data});
      Adaptation::AddTerms(*this, dense, output);
      Simd().finish({sums.data, outputs_}, rows, outputs_, sums, outputs_);
    });
  }

  void AddTo(Footprint& footprint) const override {
    weights_->AddTo(footprint);
    if (bias_.defined()) footprint.Add(bias_.storage());
  }

 private:
  // Lets LibTorch handle an empty input, or throw for an invalid one. Neither needs the weights.
  at::Tensor RunFallback(const at::Tensor& input, const at::Tensor& residual) const {
    if (input.layout() != at::kStrided) return Run(input.to_dense(), residual);
    const at::Tensor output = at::linear(input, at::zeros({}).expand({outputs_, inputs_}), bias_);
    if (output.numel() == 0) return epilogue_.Apply(output, residual);
    throw std::runtime_error("a packed linear layer cannot take this tensor; set optimize: false");
  }

  const int64_t outputs_;
  const int64_t inputs_;
  const Epilogue epilogue_;
  const at::Tensor bias_;
  const std::unique_ptr<const Weights> weights_;
};

}  // namespace

bool CanPack(const LinearLayer& layer) {
  const auto& [weight, bias] = layer;
  return IsDenseFloat(weight) && weight.dim() == 2 && weight.numel() > 0 &&
         (!bias.defined() || (IsDenseFloat(bias) && bias.sizes() == weight.sizes().slice(0, 1)));
}

std::unique_ptr<const PackedLayer> Pack(const LinearLayer& layer, Epilogue epilogue,
                                        Precision precision) {
  return std::make_unique<PackedLinear>(layer, epilogue, precision);
}

}  // namespace torchd
