#include "server/access/address.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

#include "core/base/text.h"

namespace torchd {

absl::StatusOr<Address> Address::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  const std::string_view host =
      colon == std::string_view::npos ? "127.0.0.1" : text.substr(0, colon);
  Address address{.host = std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]"))};
  const bool host_ok = !address.host.empty() && !absl::StrContains(host, '/') &&
                       absl::StrContains(host, ':') == host.starts_with('[');
  if (!host_ok || !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return InvalidArgument(Quote(text),
                           " is not HOST:PORT, such as 127.0.0.1:8001 or 0.0.0.0:8001");
  }
  return address;
}

std::string Address::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

bool Address::IsLoopback() const {
  if (in_addr v4{}; inet_pton(AF_INET, host.c_str(), &v4) == 1)
    return ntohl(v4.s_addr) >> 24U == 127;
  if (in6_addr v6{}; inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return host == "localhost";
}

absl::Status Address::CheckNotInUse() const {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &found) != 0)
    return absl::OkStatus();  // listening will report the error
  bool is_in_use = false;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    const int probe = socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0) continue;
    const int on = 1;
    setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    is_in_use |= bind(probe, each->ai_addr, each->ai_addrlen) != 0 && errno == EADDRINUSE;
    close(probe);
  }
  freeaddrinfo(found);
  if (!is_in_use) return absl::OkStatus();
  return Unavailable("cannot listen on ", ToString(), "; the port is in use");
}

}  // namespace torchd
