#pragma once

#include <string>

#include "torchd/v1/admin.pb.h"

namespace torchd::cli {

std::string ForPeople(const v1::GetMemoryResponse& memory);

}  // namespace torchd::cli
