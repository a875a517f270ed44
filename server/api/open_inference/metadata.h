// What a version's inputs and outputs are, in the protocol's terms.
#pragma once

#include "inference/service.pb.h"

#include "core/version/version.h"

namespace torchd::oip {

// Without the list of versions.
inference::ModelMetadataResponse MetadataOf(const Version& version);
inference::ModelConfig ConfigOf(const Version& version);

}  // namespace torchd::oip
