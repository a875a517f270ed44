#pragma once

#include <string>

#include "absl/random/random.h"
#include "absl/strings/str_format.h"

namespace torchd {

// 128 random bits in hexadecimal, for an id that must not repeat. It is not fit to be a secret.
inline std::string RandomToken() {
  absl::BitGen random;
  return absl::StrFormat("%016x%016x", random(), random());
}

}  // namespace torchd
