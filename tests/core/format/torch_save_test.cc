// Pickles that Python would not write. tests/e2e/test_formats.py has those that it does.
#include "core/format/torch_save.h"

#include <string>

#include "absl/strings/str_cat.h"

#include "tests/support/testing.h"

namespace torchd::test {
namespace {

using namespace std::string_literals;  // NOLINT(google-build-using-namespace)

// Every storage has the four bytes "abcd".
absl::StatusOr<Contents> ReadPickled(const std::string& pickle) {
  return ReadTorchSave([&](const std::string& name) -> absl::StatusOr<SharedBytes> {
    return StringSource(name == "data.pkl" ? pickle : "abcd");
  });
}

// A U8 tensor of rank 1. The arguments are pickled numbers.
std::string Tensor(const std::string& offset, const std::string& size, const std::string& stride) {
  return absl::StrCat("ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nByteStorage\n",
                      "U\x01zU\x03", "cpuK\x04tQ", offset, size, "\x85", stride, "\x85\x89}tR");
}

TEST(TorchSaveTest, AViewMustLieWithinItsStorage) {
  const Contents stepped = ReadPickled(Tensor("K\1", "K\2", "K\2") + ".").value();
  EXPECT_EQ(ReadAll(*stepped.tensors.at(0).data).value(), "bd");
  const std::string huge = "\x8a\x08\0\0\0\0\0\0\0\x40"s;
  const std::string minus_one = "J\xff\xff\xff\xff";
  for (const std::string& tensor : {Tensor("K\2", "K\2", "K\2"), Tensor(minus_one, "K\1", "K\1"),
                                    Tensor("K\3", "K\2", minus_one), Tensor("K\0"s, "K\5", huge)})
    EXPECT_THAT(ReadPickled(tensor + "."), IsInvalid("do not fit its storage"));
  EXPECT_THAT(ReadPickled(Tensor("K\0"s, minus_one, "K\1") + "."), IsInvalid("negative"));
}

TEST(TorchSaveTest, EveryCutAndEveryChangedByteGivesAnAnswer) {
  const std::string whole = "\x80\2}(U\1a" + Tensor("K\1", "K\2", "K\2") + "q\1U\1b]h\1au.";
  ASSERT_EQ(ReadPickled(whole).value().tensors.size(), 2U);
  for (size_t at = 0; at < whole.size(); ++at) {
    EXPECT_THAT(ReadPickled(whole.substr(0, at)), IsInvalid("truncated"));
    for (int byte = 0; byte < 256; ++byte) {
      std::string changed = whole;
      changed[at] = static_cast<char>(byte);
      const absl::StatusOr<Contents> read = ReadPickled(changed);
      ASSERT_TRUE(read.ok() || absl::IsInvalidArgument(read.status())) << read.status();
      for (const StoredTensor& tensor : read.value_or(Contents()).tensors)
        ASSERT_THAT(ReadAll(*tensor.data), IsOk());
    }
  }
}

TEST(TorchSaveTest, DeepAndSelfMultiplyingListsAreBounded) {
  const Contents deep =
      ReadPickled(std::string(100'000, ']') + std::string(99'999, 'a') + ".").value();
  EXPECT_THAT(deep.notes, testing::ElementsAre(testing::HasSubstr("passed over")));
  std::string doubling = "X\0\0\1\0"s + std::string(1 << 16, 'x');
  for (int i = 0; i < 30; ++i) doubling += "2\x86";
  EXPECT_THAT(ReadPickled(doubling + "."), IsInvalid("expand to over"));
}

}  // namespace
}  // namespace torchd::test
