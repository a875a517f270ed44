// A layer's last steps, in one pass over its output. Internal to core/kernels.
#pragma once

#include "core/kernels/layer.h"

namespace torchd {

// The part of `epilogue` that oneDNN should do.
Activation FusedActivation(const Epilogue& epilogue, const at::Tensor& residual);

// Does the rest, mostly in place. REQUIRES: `output` is new, dense and F32.
at::Tensor FinishEpilogue(at::Tensor output, const at::Tensor& residual, const Epilogue& epilogue,
                          Activation done);

// Throws if this CPU has no fast code for `precision`.
void RequireSupport(Precision precision);

}  // namespace torchd
