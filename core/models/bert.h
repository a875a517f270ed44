// transformers' BERT, with its names for tensors, inputs and outputs.
#pragma once

#include <string_view>

#include "core/module/eager/architecture.h"

namespace torchd {

bool IsBert(std::string_view architecture);
const Architecture& BertArchitecture();

}  // namespace torchd
