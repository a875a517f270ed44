#include "core/store/local_store.h"

#include <fstream>

#include "absl/status/status_macros.h"

#include "tests/support/faulty_files.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;

// The SHA-256 of "abc", from FIPS 180.
constexpr std::string_view kAbc =
    "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

class LocalStoreTest : public testing::Test {
 protected:
  absl::Status AddVersion(int64_t number, std::string_view module) {
    const std::unique_ptr<StagedBlob> blob = store_->Stage("model.pt").value();
    EXPECT_THAT(blob->Append(module), IsOk());
    VersionRecord record{.number = number};
    record.metadata["key"] = "é\n";
    record.module = blob->Finish();
    Manifest manifest = store_->ReadManifest("m").value();
    manifest.generation = number;
    manifest.versions.push_back(number);
    return store_->Apply("m",
                         {.manifest = manifest, .new_version = &record, .blobs = {blob.get()}});
  }

  absl::Status Reopen() {
    store_.reset();
    ABSL_ASSIGN_OR_RETURN(store_, OpenLocalStore(folder_.path(), files_));
    return absl::OkStatus();
  }

  TempFolder folder_;
  const fs::path model_ = folder_.path() / "store/m";
  std::shared_ptr<FaultyFiles> files_ = std::make_shared<FaultyFiles>(folder_.path());
  std::unique_ptr<Store> store_ = OpenLocalStore(folder_.path(), files_).value();
};

TEST_F(LocalStoreTest, AVersionIsOrdinaryFilesThatSurviveReopening) {
  ASSERT_THAT(AddVersion(1, "abc"), IsOk());
  ASSERT_THAT(Reopen(), IsOk());
  EXPECT_THAT(store_->ListModels().value(), testing::ElementsAre("m"));
  EXPECT_EQ(ReadFile(model_ / "blobs" / kAbc).value(), "abc");
  EXPECT_EQ(store_->ReadVersion("m", 1).value().metadata, (Metadata{{"key", "é\n"}}));
}

TEST_F(LocalStoreTest, EverythingIsSyncedBeforeTheManifestNamesIt) {
  ASSERT_THAT(AddVersion(1, "abc"), IsOk());
  files_->FailCall(-1);
  ASSERT_THAT(AddVersion(2, "def"), IsOk());
  std::vector<std::string> calls = files_->calls();
  std::erase_if(calls, [](const std::string& call) {
    return !call.starts_with("sync") && !call.starts_with("rename");
  });
  EXPECT_THAT(calls, testing::ElementsAre("sync staged", "rename staged", "sync blobs",
                                          "sync 2.json", "sync versions", "sync manifest.json.new",
                                          "rename manifest.json.new", "sync m"));
}

TEST_F(LocalStoreTest, AStaleGenerationIsRefused) {
  ASSERT_THAT(AddVersion(1, "abc"), IsOk());
  EXPECT_THAT(AddVersion(1, "def"), Fails(StatusCode::kAborted, "has changed"));
}

TEST_F(LocalStoreTest, OpeningClearsAwayWhatACrashLeft) {
  ASSERT_THAT(AddVersion(1, "abc"), IsOk());
  const std::array leftovers = {folder_.path() / "staging/torchd-staged-9", model_ / "blobs/0123",
                                model_ / "versions/2.json"};
  for (const fs::path& path : leftovers) std::ofstream(path) << "partial";
  ASSERT_THAT(Reopen(), IsOk());
  for (const fs::path& path : leftovers) EXPECT_FALSE(fs::exists(path)) << path;
  EXPECT_TRUE(fs::exists(model_ / "blobs" / kAbc));
}

TEST_F(LocalStoreTest, NothingIsClearedAwayBesideADamagedRecord) {
  ASSERT_THAT(AddVersion(1, "abc"), IsOk());
  std::ofstream(model_ / "versions/1.json") << "{";
  ASSERT_THAT(Reopen(), IsOk());
  EXPECT_THAT(store_->ReadVersion("m", 1), Fails(StatusCode::kDataLoss, "1.json"));
  EXPECT_TRUE(fs::exists(model_ / "blobs" / kAbc));
}

TEST_F(LocalStoreTest, NothingIsWrittenOverVersionsWhoseManifestIsLost) {
  ASSERT_THAT(AddVersion(1, "abc"), IsOk());
  fs::remove(model_ / "manifest.json");
  fs::remove(model_ / "manifest.spare.json");
  ASSERT_THAT(Reopen(), IsOk());
  EXPECT_THAT(store_->ReadManifest("m"), Fails(StatusCode::kDataLoss, "is missing"));
}

TEST_F(LocalStoreTest, NoFlippedBitInARecordOrAManifestIsBelieved) {
  ASSERT_THAT(AddVersion(1, "abc"), IsOk());
  const Manifest manifest = store_->ReadManifest("m").value();
  const std::string record = ToJson(store_->ReadRecord("m", 1).value());
  for (const char* name : {"manifest.json", "versions/1.json"}) {
    const std::string sound = ReadFile(model_ / name).value();
    for (size_t bit = 0; bit < sound.size() * 8; ++bit) {
      std::string text = sound;
      text[bit / 8] = static_cast<char>(text[bit / 8] ^ (1U << (bit % 8)));
      std::fstream(model_ / name) << text;
      ASSERT_EQ(store_->ReadManifest("m").value(), manifest) << text;
      const absl::StatusOr<VersionRecord> read = store_->ReadRecord("m", 1);
      ASSERT_TRUE(read.ok() ? ToJson(*read) == record : absl::IsDataLoss(read.status())) << text;
    }
    std::ofstream(model_ / name) << sound;
  }
}

TEST_F(LocalStoreTest, ANewerFormatIsRefusedByName) {
  ASSERT_THAT(AddVersion(1, "abc"), IsOk());
  std::ofstream(model_ / "manifest.json") << R"({"format": 99})";
  EXPECT_THAT(Reopen(), Fails(StatusCode::kFailedPrecondition, "store format 99"));
}

TEST(ModelNameTest, CannotLeaveTheStoreOrDriveATerminal) {
  for (const char* name : {"", "..", "a/b", ".hidden", "a\nb", "\xff"})
    EXPECT_THAT(CheckModelName(name), IsInvalid("cannot name"));
  EXPECT_THAT(CheckModelName("résnet 18.a1_in1k"), IsOk());
}

}  // namespace
}  // namespace torchd::test
