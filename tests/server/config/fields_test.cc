// Goes through the table of config keys, so that a new key is tested without an edit here.
#include "core/config/fields.h"

#include <set>

#include "google/protobuf/util/json_util.h"
#include "nlohmann/json.hpp"

#include "core/config/config_json.h"
#include "core/format/sha256.h"
#include "server/config/config_proto.h"
#include "server/config/config_yaml.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

using google::protobuf::Descriptor;
using Json = nlohmann::json;

// Gives `value` something other than its default, and returns that as a user would write it.
// `in_yaml` is false for the JSON form of the ModelConfig message.
template <typename T>
Json Change(T& value, const fields::Traits& traits, bool in_yaml) {
  if constexpr (std::is_same_v<T, PlainValues>) {
    value = {{"n", int64_t{3}}};
    const Json list = Json::array({{{"name", "n"}, {"int_value", 3}}});
    if (in_yaml) return {{"n", 3}};
    return traits.role == std::string("sample input") ? Json{{"inputs", list}} : list;
  } else if constexpr (fields::Section<T>) {
    Json json;
    fields::ForEach(value, [&](const auto& field, auto& member) {
      // `optimize: false` rules out a precision, and `no_gates` rules out gates.
      if (field.form != fields::kNotAKey && field.key != "optimize" && field.key != "no_gates")
        json[std::string(field.key)] = Change(member, field, in_yaml);
    });
    return json;
  } else if constexpr (fields::Optional<T>) {
    return Change(value.emplace(), traits, in_yaml);
  } else if constexpr (std::is_same_v<T, Shape>) {
    return value = traits.form == fields::kShape ? Shape{1, 1, -1} : Shape{2};
  } else if constexpr (fields::List<T>) {
    return Json::array({Change(value.emplace_back(), traits, in_yaml)});
  } else if constexpr (fields::Map<T>) {
    const Json member = Change(value["name"], traits, in_yaml);
    return {{"name", traits.form == fields::kParents ? Json{{"parents", member}} : member}};
  } else if constexpr (std::is_same_v<T, absl::Duration>) {
    value = absl::Milliseconds(1500);
    return "1.5s";
  } else if constexpr (std::is_same_v<T, DType>) {
    value = DType::kU8;
    return "DTYPE_U8";
  } else if constexpr (std::is_same_v<T, Precision>) {
    return Name(value = Precision::kInt8);
  } else if constexpr (std::is_same_v<T, std::string>) {
    return value = "text";
  } else if constexpr (std::is_same_v<T, bool>) {
    return value = !value;
  } else {
    return value = std::is_same_v<T, double> ? T(0.25) : value + 1;
  }
}

absl::StatusOr<ModelConfig> FromYaml(const std::string& text) {
  return ParseConfigYaml(text, [](const std::string&) { return absl::NotFoundError("no file"); });
}

absl::StatusOr<ModelConfig> FromJsonField(const std::string& text) {
  v1::ModelConfig proto;
  proto.set_json(text);
  return FromProto(proto);
}

TEST(FieldsTest, EveryKeyIsReadFromYamlJsonAndTheMessage) {
  ModelConfig expected;
  const std::string text = Change(expected, {}, /*in_yaml=*/true).dump();
  ModelConfig unused;
  v1::ModelConfig proto;
  ASSERT_THAT(google::protobuf::util::JsonStringToMessage(
                  Change(unused, {}, /*in_yaml=*/false).dump(), &proto),
              IsOk());
  for (const auto& read : {FromYaml(text), FromJsonField(text), FromProto(proto)}) {
    ASSERT_THAT(read, IsOk());
    EXPECT_EQ(ToJson(*read), ToJson(expected));
    const auto& [gates, auto_rollback, source, max_versions, max_age, batching] = read->stated;
    EXPECT_TRUE(gates && auto_rollback && source && max_versions && max_age && batching);
  }
}

// Lists the dotted keys of all single values.
template <typename T>
void AddKeys(const T& value, const std::string& key, std::set<std::string>& keys) {
  if constexpr (fields::Section<T>) {
    fields::ForEach(value, [&](const auto& field, const auto& member) {
      if (field.form != fields::kNotAKey) AddKeys(member, key + "." + std::string(field.key), keys);
    });
  } else if constexpr (fields::Optional<T> || fields::List<T>) {
    AddKeys(typename T::value_type(), key, keys);
  } else if constexpr (fields::Map<T>) {
    AddKeys(typename T::mapped_type(), key, keys);
  } else {
    keys.insert(key);
  }
}

void AddProtoKeys(const Descriptor* type, const std::string& key, std::set<std::string>& keys) {
  const std::set<std::string_view> single = {"Duration", "Value", "Sample", "KindConfig"};
  if (type == nullptr || single.contains(type->name())) {
    keys.insert(key);
  } else if (type->map_value() != nullptr) {
    AddProtoKeys(type->map_value()->message_type(), key, keys);
  } else {
    for (int i = 0; i < type->field_count(); ++i)
      AddProtoKeys(type->field(i)->message_type(), key + "." + std::string(type->field(i)->name()),
                   keys);
  }
}

TEST(FieldsTest, TheTableAndTheMessageHaveTheSameKeys) {
  std::set<std::string> in_table = {".json"};
  std::set<std::string> in_message;
  AddKeys(ModelConfig(), "", in_table);
  AddProtoKeys(v1::ModelConfig::descriptor(), "", in_message);
  EXPECT_EQ(in_table, in_message);
}

TEST(FieldsTest, EveryKeyIsStoredAndShownInADiff) {
  ModelConfig config{.optimize = false};
  Change(config, {}, true);
  Change(config.declared, {}, true);
  const ModelConfig read = ParseModelConfig(ToJson(config)).value();
  EXPECT_EQ(ToJson(read), ToJson(config));
  EXPECT_EQ(read.declared, config.declared);
  std::map<std::string, std::string> defaults = Settings(ModelConfig());
  for (const auto& [key, text] : Settings(read)) EXPECT_NE(text, defaults[key]) << key;
}

// A new key that fails this test needs kUnlessDefault. Otherwise every model would get a new
// version when torchd is upgraded.
TEST(FieldsTest, AConfigKeepsItsDigestFromReleaseToRelease) {
  const ModelConfig config = FromYaml(R"(
inputs: {a: {}, b: {dtype: F32, shape: [-1, -1], pad: {value: -.inf}}}
outputs: {c: {}, d: {trim: 1}}
gates: {inputs: {a: 1.5, b: [[2]]}, outputs: {c: [[3.0]]}, tolerance: .inf}
)")
                                 .value();
  EXPECT_EQ(Sha256Of(ToJson(config)),
            "4ce7bcf309b4b875351f8b64b5b27f3093caa67fabd1348e322a8b528c34fd02");
}

TEST(FieldsTest, OnlyAKeyThatIsPresentStatesARule) {
  EXPECT_FALSE(FromYaml("gates:\nretention: {max_age: 1d}").value().stated.gates);
  EXPECT_FALSE(FromYaml("retention: {max_age: 1d}").value().stated.max_versions);
  EXPECT_TRUE(FromYaml("gates: []").value().stated.gates);
  EXPECT_TRUE(FromYaml("no_gates: true").value().stated.gates);
  EXPECT_FALSE(FromYaml("no_gates: false").value().stated.gates);
  EXPECT_FALSE(FromJsonField(R"({"source": null, "max_queue": null})").value().stated.source);
}

TEST(FieldsTest, JsonIsBoundedAndNamesNoFile) {
  EXPECT_THAT(FromJsonField(R"({"samples": {"x": "x.npy"}})"), IsInvalid("'x.npy' names a file"));
  EXPECT_THAT(FromJsonField(std::string(kMaxConfigTextSize + 1, ' ')), IsInvalid("4.0 MiB"));
  EXPECT_THAT(FromJsonField(std::string(1000, '[')), IsInvalid("nested too deeply"));
  EXPECT_THAT(FromJsonField(R"({"json": "{}"})"), IsInvalid("unknown key 'json'"));
  EXPECT_THAT(FromJsonField(R"({"batching": {"max_wait": 2}})").status().message(),
              testing::StartsWith("'batching.max_wait' must be a time"));
}

}  // namespace
}  // namespace torchd::test
