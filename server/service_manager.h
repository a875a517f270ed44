#pragma once

#include <string_view>

namespace torchd {

// Tells systemd a state, such as "READY=1", if it has asked for that with $NOTIFY_SOCKET.
void NotifyServiceManager(std::string_view state);

}  // namespace torchd
