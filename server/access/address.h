#pragma once

#include <string>
#include <string_view>

#include "core/base/status.h"

namespace torchd {

struct Address {
  std::string host;
  int port = 0;

  // HOST:PORT, or [IPV6]:PORT. A port alone is on 127.0.0.1.
  static absl::StatusOr<Address> Parse(std::string_view text);

  std::string ToString() const;

  // True only for "localhost" and loopback addresses: what another name resolves to can change.
  bool IsLoopback() const;

  // Fails if any of the host's addresses is in use. gRPC would be content with one free address.
  absl::Status CheckNotInUse() const;
};

}  // namespace torchd
