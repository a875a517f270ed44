// A tokenizer's first stage, which cleans up text. Internal to core/processing/tokenizer.
#pragma once

#include <functional>

#include "core/processing/tokenizer/text.h"

namespace torchd::tokenizer {

using Normalizer = std::function<void(Text&)>;

// From tokenizer.json's `normalizer`, which may be null. Throws for a type that is unknown.
Normalizer ReadNormalizer(const nlohmann::json& json);

}  // namespace torchd::tokenizer
