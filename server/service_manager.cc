#include "server/service_manager.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstddef>
#include <cstdlib>

#include "absl/log/absl_log.h"

#include "core/format/byte_source.h"

namespace torchd {

// The protocol is one datagram, which sd_notify(3) documents as stable, so libsystemd is not
// needed.
void NotifyServiceManager(std::string_view state) {
  const char* given = std::getenv("NOTIFY_SOCKET");
  if (given == nullptr || *given == '\0') return;
  const std::string_view path = given;
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t size = path.copy(address.sun_path, sizeof(address.sun_path));
  if (path[0] == '@') address.sun_path[0] = '\0';  // an abstract name
  const int descriptor = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (sendto(descriptor, state.data(), state.size(), MSG_DONTWAIT,
             reinterpret_cast<const sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + size) < 0)
    ABSL_LOG(WARNING) << FileError("notify", path).message();
  if (descriptor >= 0) close(descriptor);
}

}  // namespace torchd
