// Finds out whether a request's answer depends on the others in its batch.
#pragma once

#include <memory>

#include "core/base/status.h"
#include "core/version/batch_verdicts.h"
#include "core/version/prober.h"

namespace torchd {

// Runs the probe alone, and in batches beside variations of itself and beside extreme values. Fails
// if its answer changes, or if the code shows that it could. Returns false if nothing was learnt,
// as when the probe has no variation. May throw.
absl::StatusOr<bool> CheckRowsAreIndependent(const Version& version, BatchVerdicts& verdicts,
                                             std::unique_ptr<Replica>& replica, const Probe& probe,
                                             Prober& prober);

}  // namespace torchd
