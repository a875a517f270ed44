#pragma once

namespace torchd {

// Sends the log to standard error, one line to a message. REQUIRES: called once.
void StartLogging();

}  // namespace torchd
