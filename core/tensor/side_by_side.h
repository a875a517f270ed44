#pragma once

#include "absl/functional/function_ref.h"

namespace torchd {

// Runs `own` on the calling thread, and `other` on a background thread meanwhile. If none has taken
// it by the time `own` ends, runs `other` here too. REQUIRES: neither throws.
void RunSideBySide(absl::FunctionRef<void()> own, absl::FunctionRef<void()> other);

}  // namespace torchd
