// What a version's inputs and outputs are, in the protocol's terms.
#pragma once

#include "inference/service.pb.h"

#include "core/dispatch/live_version.h"

namespace torchd::oip {

// Without the list of versions.
inference::ModelMetadataResponse MetadataOf(const LiveVersion& live);
inference::ModelConfig ConfigOf(const LiveVersion& live);

}  // namespace torchd::oip
