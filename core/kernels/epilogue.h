// A layer's last steps, in one pass over its output. Internal to core/kernels.
#pragma once

#include "core/kernels/layer.h"

namespace torchd {

// Whether `residual` can be added to the F32 `output` element by element, in memory order.
bool HasLayoutOf(const at::Tensor& residual, const at::Tensor& output);

// The activation that oneDNN should fuse into the layer; kNone if FinishEpilogue must apply it.
Activation FusedActivation(const Epilogue& epilogue, const at::Tensor& residual);

// Applies what remains after `done`, mostly in place. REQUIRES: `output` is new, dense and F32.
at::Tensor FinishEpilogue(at::Tensor output, const at::Tensor& residual, const Epilogue& epilogue,
                          Activation done);

// Throws if this CPU has no fast code for `precision`.
void RequireSupport(Precision precision);

}  // namespace torchd
