// Gives a change that is sent again, with the same request id, the result of its first try.

#pragma once

#include <optional>
#include <string>

#include "core/base/status.h"
#include "core/serving/change.h"

namespace torchd {

// Nothing if the manifest does not know the id. INVALID_ARGUMENT if another change used the id.
absl::StatusOr<std::optional<ChangeResult>> FindFirstResult(const Manifest& manifest,
                                                            const std::string& request_id,
                                                            const Change& change);

// The manifest keeps the last 64 results.
void RememberResult(Manifest& manifest, const std::string& request_id, const Change& change,
                    const ChangeResult& result);

}  // namespace torchd
