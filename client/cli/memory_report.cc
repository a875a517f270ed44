#include "client/cli/memory_report.h"

#include <cstdlib>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "client/cli/table.h"
#include "client/cli/words.h"
#include "core/base/text.h"

namespace torchd::cli {

std::string ForPeople(const v1::GetMemoryResponse& memory) {
  std::vector<Row> rows = {{"PART", "SIZE", "HELD BY"}};
  const auto add = [&](const std::string& part, int64_t bytes, const std::string& holders = "") {
    rows.push_back({part, (bytes < 0 ? "-" : "") + HumanBytes(std::abs(bytes)), holders});
  };
  add("weights", memory.weight_bytes());
  int64_t streams = 0;
  for (const v1::GetMemoryResponse::Version& version : memory.versions()) {
    std::vector<std::string> holders(version.held_by().begin(), version.held_by().end());
    for (std::string& holder : holders) {
      if (holder == "streams") holder = Counted(version.open_streams(), "stream");
    }
    add(absl::StrCat("  ", version.model(), " version ", version.version(),
                     version.device() == "cpu" ? "" : absl::StrCat(", on ", version.device())),
        version.weight_bytes(), absl::StrJoin(holders, ", "));
    streams += version.open_streams();
  }
  add("pools", memory.pool_bytes());
  add("streams", memory.stream_bytes(), streams > 0 ? Counted(streams, "stream") : "");
  add("uploads", memory.upload_bytes(),
      memory.open_uploads() > 0 ? Counted(memory.open_uploads(), "upload") : "");
  add("other tensors", memory.other_tensor_bytes());
  add("program", memory.program_bytes());
  add("allocator slack", memory.slack_bytes());
  add("unexplained", memory.unexplained_bytes());
  add("resident", memory.resident_bytes());
  return FormatTable(rows);
}

}  // namespace torchd::cli
