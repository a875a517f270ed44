#pragma once

#include "absl/status/status.h"

namespace torchd {

// What every front end answers to an admin call when it listens beyond loopback.
inline absl::Status AdminIsOff() {
  return absl::PermissionDeniedError(
      "admin calls and downloads are off, because torchd listens beyond loopback; on a network "
      "that "
      "you trust, start it with --insecure-admin");
}

}  // namespace torchd
