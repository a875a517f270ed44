#include "core/format/finished_file.h"

#include <chrono>
#include <filesystem>
#include <fstream>

#include "gmock/gmock.h"

#include "core/format/byte_source.h"
#include "tests/support/testing.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

class UnchangingFileTest : public testing::Test {
 protected:
  void SetUp() override {
    std::ofstream(path_) << "first";
    // The kernel's clock may not tick between two writes.
    fs::last_write_time(path_, fs::last_write_time(path_) - std::chrono::seconds(1));
    file_ = OpenUnchangingFile(path_).value();
  }

  const test::TempFolder folder_;
  const fs::path path_ = folder_.path() / "weights";
  SharedBytes file_;
};

TEST_F(UnchangingFileTest, FailsOnceItIsOverwritten) {
  std::ofstream(path_) << "other";
  EXPECT_THAT(ReadAll(*file_), test::Fails(absl::StatusCode::kDataLoss, "was written to"));
}

TEST_F(UnchangingFileTest, KeepsItsBytesWhenAnotherIsRenamedOverIt) {
  std::ofstream(folder_.path() / "next") << "the next";
  fs::rename(folder_.path() / "next", path_);
  EXPECT_EQ(ReadAll(*file_).value_or(""), "first");
}

}  // namespace
}  // namespace torchd
