#include "core/format/safetensors.h"

#include <cstring>

#include "absl/strings/str_format.h"

#include "tests/support/testing.h"

namespace torchd::test {
namespace {

std::string File(const std::string& header, size_t data_size) {
  const uint64_t length = header.size();
  std::string bytes(sizeof(length), '\0');
  std::memcpy(bytes.data(), &length, sizeof(length));
  return bytes + header + std::string(data_size, '\0');
}

absl::StatusOr<SafetensorsHeader> Read(std::string bytes) {
  return ReadSafetensorsHeader(*StringSource(std::move(bytes)));
}

std::string Entry(const char* name, const char* shape, const char* offsets,
                  const char* dtype = "U8") {
  return absl::StrFormat(R"("%s":{"dtype":"%s","shape":%s,"data_offsets":%s})", name, dtype, shape,
                         offsets);
}

TEST(SafetensorsTest, RefusesEachKindOfDamageByName) {
  const std::string a = Entry("a", "[2]", "[0,2]");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"\x01\x02\x03", "only 3 bytes"},
      {File("", 4), "header length of 0"},
      {std::string(20, '\x7f'), "header length"},
      {File("{}      ", 0).substr(0, 12), "truncated"},
      {File("[]", 0), "JSON object"},
      {File("{} {}", 0), "not valid JSON"},
      {File("{\"\xff\":1}", 0), "not valid JSON"},
      {File("{" + a + "," + a + "}", 2), "'a' is repeated"},
      {File(R"({"__metadata__":{"k":"a","k":"b"}})", 0), "'k' is repeated"},
      {File(R"({"__metadata__":{"step":1}})", 0), "'step' is not a string"},
      {File(R"({"a":{"dtype":"U8","shape":[]}})", 1), "tensor 'a': it has no list 'data_offsets'"},
      {File(R"({"a":{"shape":[],"data_offsets":[0,1]}})", 1), "no 'dtype'"},
      {File("{" + Entry("a", "[1]", "[0,1]", "u8") + "}", 1), "'u8' is unknown"},
      {File("{" + Entry("a", "[-1]", "[0,1]") + "}", 1), "whole numbers"},
      {File("{" + Entry("a", "[1.0]", "[0,1]") + "}", 1), "whole numbers"},
      {File("{" + Entry("a", "[1]", "[0,1,2]") + "}", 1), "two numbers"},
      {File("{" + Entry("a", "[4294967296,4294967296]", "[0,0]") + "}", 0), "too large"},
      {File("{" + Entry("a", "[3]", "[0,2]") + "}", 2), "needs 3 bytes"},
      {File("{" + Entry("a", "[2]", "[2,0]") + "}", 2), "needs 2 bytes"},
      {File("{" + Entry("a", "[3]", "[0,2]", "F4") + "}", 2), "whole number of bytes"},
      {File("{" + a + "," + Entry("b", "[1]", "[3,4]") + "}", 4), "'b' follows a hole"},
      {File("{" + a + "," + Entry("b", "[1]", "[1,2]") + "}", 2), "'b' overlaps"},
      {File("{" + a + "}", 1), "truncated"},
      {File("{" + a + "}", 3), "stray bytes"},
  };
  for (const auto& [bytes, phrase] : cases) EXPECT_THAT(Read(bytes), IsInvalid(phrase));
}

TEST(SafetensorsTest, AcceptsWhatOtherWritersProduce) {
  for (const char* header :
       {"{}", " {}\n ", R"({"__metadata__":null})", R"({"__metadata__":{}})"}) {
    EXPECT_THAT(Read(File(header, 0)), IsOk()) << header;
  }
  const std::string json =
      R"({"late":{"data_offsets":[4,6],"extra":[1],"shape":[4],"dtype":"F4"},)" +
      Entry("empty", "[0,3]", "[4,4]") + R"(,"__metadata__":{"k":"\u00e9"},)" +
      Entry("", "[]", "[0,4]", "F32") + "}";
  const SafetensorsHeader header = Read(File(json, 6)).value();
  EXPECT_EQ(header.metadata, (Metadata{{"k", "é"}}));
  ASSERT_EQ(header.entries.size(), 3U);
  EXPECT_EQ(header.entries[0].name, "");
  EXPECT_EQ(header.entries[2].type, (TensorType{DType::kF4, {4}}));
  EXPECT_EQ(header.entries[2].offset, 8 + json.size() + 4);
}

TEST(SafetensorsTest, AHeaderLengthThatLooksLikeAnotherFormatIsStillSafetensors) {
  std::string json = "{}";
  json.resize('<', ' ');
  EXPECT_THAT(Read(File(json, 0)), IsOk());
  EXPECT_THAT(Read(File(json, 1)), IsInvalid("stray bytes"));
}

}  // namespace
}  // namespace torchd::test
