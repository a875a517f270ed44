// Recognises a file that is only a part of a checkpoint, so that a refusal can say how to get the
// whole.
#pragma once

#include <string>
#include <string_view>

#include "core/format/contents.h"

namespace torchd {

// What the file is and what to do; empty if it does not look like a part. This is a guess, so use
// it only to explain why a file does not fit.
std::string DescribeFragment(std::string_view file_name, const Contents& contents);

}  // namespace torchd
