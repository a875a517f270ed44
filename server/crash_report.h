#pragma once

namespace torchd {

// If the process crashes, its last log line then says which model, version and request it was
// running, and files that it was loading are set aside (see Crashes).
void ReportCrashes(bool as_json);

}  // namespace torchd
