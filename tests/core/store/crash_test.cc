// Every file call of a change meets each fault in turn, and then the machine crashes.
#include <functional>
#include <optional>
#include <ostream>

#include "ATen/ops/arange.h"
#include "absl/strings/str_cat.h"

#include "core/format/sha256.h"
#include "tests/support/faulty_files.h"
#include "tests/support/scaler.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

// The store has scales 2 and 3 beforehand, and room for no third version.
constexpr float kOldScale = 3;

struct Scenario {
  std::string name;
  std::function<absl::Status(ScalerServer&, const ChangeOptions&)> change;
  float new_scale;      // 0 for not serving
  std::string removed;  // how the name of a file that its clean-up removes starts
  bool has_dead_bytes = false;
};

void PrintTo(const Scenario& scenario, std::ostream* out) { *out << scenario.name; }

class Machine {
 public:
  // With `has_dead_bytes`, both versions use a small part of a third version's file.
  explicit Machine(bool has_dead_bytes) {
    EXPECT_THAT(
        server.Create(
            {.keep_warm = 0, .retention = {.max_versions = 2}, .stated = {.max_versions = true}}),
        IsOk());
    Tree::Dict extra;
    if (has_dead_bytes) {
      extra = {{"kept", {at::arange(70'000)}}, {"dropped", {at::arange(80'000)}}};
      EXPECT_THAT(server.PushWith(1, extra), IsOk());
      extra.pop_back();
    }
    EXPECT_THAT(server.PushWith(2, extra), IsOk());
    EXPECT_THAT(server.PushWith(kOldScale, extra), IsOk());
  }

  // What is served after a crash. Each stored version must be whole, and nothing else be left.
  float ScaleAfter(Loss loss) const {
    const TempFolder disk;
    files->Salvage(disk.path(), loss);
    ScalerServer reopened(disk.path(), std::make_shared<FileSystem>(), 1);
    EXPECT_THAT(reopened.model->Restore(), IsOk());
    std::set<std::string> named;
    const Manifest manifest = reopened.store->ReadManifest("m").value();
    for (const int64_t number : manifest.versions) {
      const VersionRecord record = reopened.store->ReadVersion("m", number).value();
      named.merge(BlobsHolding(record.blobs(), manifest.moves));
      for (const StoredFile* file : record.files())
        EXPECT_EQ(Sha256Of(*reopened.model->files().stored().Open(*file).value()).value(),
                  file->sha256);
    }
    std::set<std::string> stored;
    for (const auto& blob : std::filesystem::directory_iterator(disk.path() / "store/m/blobs"))
      stored.insert(Sha256Of(ReadFile(blob).value()));
    EXPECT_EQ(stored, named);
    EXPECT_TRUE(is_empty(disk.path() / "staging"));
    return reopened.Scale();
  }

  TempFolder folder;
  std::shared_ptr<FaultyFiles> files = std::make_shared<FaultyFiles>(folder.path());
  ScalerServer server{folder.path(), files, 1};
};

class CrashTest : public testing::TestWithParam<Scenario> {
 protected:
  // Returns whether the change was acknowledged.
  static bool Try(int call, DiskFault fault) {
    const Scenario& scenario = GetParam();
    const ChangeOptions options{.request_id = "once"};
    Machine machine(scenario.has_dead_bytes);
    machine.files->FailCall(call, fault);
    const absl::Status result = scenario.change(machine.server, options);
    SCOPED_TRACE(
        absl::StrCat(machine.files->calls().at(call), ", fault ", fault, ": ", result.ToString()));
    machine.files->FailCall(-1);

    std::vector<float> allowed = {result.ok() ? scenario.new_scale : kOldScale};
    if (absl::IsUnknown(result)) allowed.push_back(scenario.new_scale);
    EXPECT_THAT(machine.server.Scale(), testing::AnyOfArray(allowed));
    for (const Loss loss : {Loss::kNothing, Loss::kContents, Loss::kAllButRemovals, Loss::kAll})
      EXPECT_THAT(machine.ScaleAfter(loss), testing::AnyOfArray(allowed)) << absl::StrCat(loss);

    EXPECT_THAT(scenario.change(machine.server, options), IsOk());
    EXPECT_EQ(machine.server.Scale(), scenario.new_scale);
    EXPECT_EQ(machine.ScaleAfter(Loss::kAll), scenario.new_scale);
    return result.ok();
  }
};

TEST_P(CrashTest, TheModelIsWhollyOldOrWhollyNewAndAcknowledgedMeansNew) {
  Machine sound(GetParam().has_dead_bytes);
  sound.files->FailCall(-1);
  ASSERT_THAT(GetParam().change(sound.server, {.request_id = "once"}), IsOk());
  const std::vector<std::string> calls = sound.files->calls();
  ASSERT_THAT(calls, testing::Contains(testing::StartsWith("remove " + GetParam().removed)));
  int tries = 0;
  int acknowledged = 0;
  for (int call = 0; call < std::ssize(calls); ++call) {
    using enum DiskFault;
    for (const DiskFault fault : {kError, kLateError, kFullDisk, kPowerCut}) {
      ++tries;
      acknowledged += Try(call, fault) ? 1 : 0;
    }
  }
  RecordProperty("tries", tries);
  EXPECT_THAT(acknowledged, testing::AllOf(testing::Gt(0), testing::Lt(tries)));
}

INSTANTIATE_TEST_SUITE_P(
    , CrashTest,
    testing::Values(Scenario{"PushAndCleanUp",
                             [](ScalerServer& server, const ChangeOptions& options) {
                               return server.Push(4, options);
                             },
                             4, "2.json"},
                    Scenario{"Rollback",
                             [](ScalerServer& server, const ChangeOptions& options) {
                               return server.model->Rollback(options).status();
                             },
                             2, "manifest.spare.json"},
                    Scenario{"Compact",
                             [](ScalerServer& server, const ChangeOptions& /*options*/) {
                               return server.model->housekeeper().Compact();
                             },
                             kOldScale, "", true},
                    Scenario{"Delete",
                             [](ScalerServer& server, const ChangeOptions& options) {
                               return server.model->Commit(changes::Delete(), options).status();
                             },
                             0, "3.json"}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace torchd::test
