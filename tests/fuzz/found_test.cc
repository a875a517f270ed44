// Replays what the fuzzer has found. found/PARSER/NAME must be refused, or accepted if NAME
// starts with "ok-". Leaks and undefined behaviour show only under ./run asan.
#include <filesystem>

#include "core/format/byte_source.h"
#include "tests/fuzz/parsers.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

TEST(FuzzerFindsTest, AreHandled) {
  int count = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(TORCHD_FUZZER_FINDS)) {
    if (!entry.is_regular_file()) continue;
    const std::filesystem::path& file = entry.path();
    const absl::Status status = Parsers().at(file.parent_path().filename())(ReadFile(file).value());
    EXPECT_EQ(status.ok(), file.filename().native().starts_with("ok-")) << file << ": " << status;
    ++count;
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace torchd::test
