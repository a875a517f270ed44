// Fuses a layer's last steps into its product. Internal to core/kernels.
#pragma once

#include "absl/functional/function_ref.h"

#include "core/kernels/layer.h"
#include "core/kernels/simd/kernels.h"

namespace torchd {

// Has `multiply` fill in the new, dense `output`, and returns it after the epilogue. The product
// applies the epilogue itself, unless the residual has another shape, layout or dtype.
at::Tensor WithEpilogue(const at::Tensor& output, const at::Tensor& bias, const Epilogue& epilogue,
                        const at::Tensor& residual,
                        absl::FunctionRef<void(const simd::Output&)> multiply);

}  // namespace torchd
