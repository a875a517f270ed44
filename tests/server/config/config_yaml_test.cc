#include "server/config/config_yaml.h"

#include "core/config/config_json.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

absl::StatusOr<ModelConfig> Parse(const std::string& text) {
  return ParseConfigYaml(text, [](const std::string& name) -> absl::StatusOr<std::string> {
    if (name == "x.json") return "[[1, 2]]";
    return absl::InvalidArgumentError("no such file");
  });
}

constexpr const char* kEverything = R"(
method: encode
inputs:
  x: {rename: pixels, dtype: uint8, shape: [-1, 2]}
outputs:
  output.0: {rename: logits}
samples:
  - {pixels: x.json, n: 010, scale: .inf, loud: yes, word: "7", none: null}
  - pixels: [[3, 4]]
    other: {dtype: I16, data: [258]}
batching: {max_size: 32, max_wait: 1.5 ms}
max_queue: 10
keep_warm: 0
checkpoint: {optional: cache.*, allow_non_finite: true}
)";

TEST(ConfigYamlTest, SaysWhereAMisplacedKeyOrAValueOutOfRangeIs) {
  EXPECT_THAT(Parse("max_wait: 5ms").status().message(), testing::HasSubstr("under 'batching'"));
  EXPECT_THAT(Parse("batching:\n  max_size: 2\n  max_wait: 20s").status().message(),
              testing::StartsWith("line 3: batching.max_wait"));
  EXPECT_THAT(Parse("batching:\n\tmax_size: 2").status().message(), testing::HasSubstr("not tabs"));
  EXPECT_THAT(Parse("keep_warm: 1\nmax_queue:\u00a02").status().message(),
              testing::HasSubstr("line 2 has a no-break space"));
}

TEST(ConfigYamlTest, ReadsTheKeysForCheckpointsAndRollouts) {
  const absl::StatusOr<ModelConfig> parsed = Parse(R"(
checkpoint: {key: ema, rename: {"a.*": "b.*"}, resizable: wte.weight, allow_narrowing: yes}
source: {path: runs/*, marker: DONE}
gates: {name: g, inputs: {x: x.json}, outputs: {n: 3}, tolerance: .inf, relative_tolerance: 2 %}
auto_rollback: {max_failure_rate: 0.5, min_requests: 7, period: 1h30m}
retention: {max_versions: 0, max_age: 1.5d}
)");
  ASSERT_THAT(parsed, IsOk());
  const ModelConfig config = ParseModelConfig(ToJson(*parsed)).value();
  using Setting = std::pair<const std::string, std::string>;
  EXPECT_THAT(Settings(config), testing::IsSupersetOf(std::vector<Setting>{
                                    {"checkpoint.key", "ema"},
                                    {"checkpoint.rename.a.*", "b.*"},
                                    {"checkpoint.resizable", R"(["wte.weight"])"},
                                    {"checkpoint.allow_narrowing", "true"},
                                    {"source.path", "runs/*"},
                                    {"source.marker", "DONE"},
                                    {"auto_rollback.enabled", "true"},
                                    {"auto_rollback.max_failure_rate", "0.5"},
                                    {"auto_rollback.min_requests", "7"},
                                    {"auto_rollback.period", "1h30m"},
                                    {"retention.max_versions", "0"},
                                    {"retention.max_age", "36h"}}));
  EXPECT_EQ(config.gates.at(0).outputs, (PlainValues{{"n", int64_t{3}}}));
  EXPECT_EQ(config.gates.at(0).relative_tolerance, 0.02);
  EXPECT_GT(config.gates.at(0).tolerance, 1e300);
  EXPECT_TRUE(Parse("auto_rollback: true").value().auto_rollback.enabled);
  EXPECT_FALSE(Parse("auto_rollback: off").value().auto_rollback.enabled);
  EXPECT_THAT(Parse("auto_rollback: {max_failure_rate: 5}"), IsInvalid("0.05 or 5%"));
  EXPECT_THAT(Parse("retention: {max_age: 30}"), IsInvalid("with its unit"));
  EXPECT_THAT(Parse("checkpoint: {rename: {a*: b}}"), IsInvalid("as many '*'"));
}

TEST(ConfigYamlTest, ReadsEveryKeyAndTheStoredFormKeepsThem) {
  const ModelConfig config = ParseModelConfig(ToJson(Parse(kEverything).value())).value();
  EXPECT_EQ(config.method, "encode");
  EXPECT_EQ(config.inputs.at("x").rename, "pixels");
  EXPECT_EQ(config.inputs.at("x").dtype, DType::kU8);
  EXPECT_EQ(config.inputs.at("x").shape, (Shape{-1, 2}));
  EXPECT_EQ(config.outputs.at("output.0").rename, "logits");
  EXPECT_EQ(config.samples.at(0), (PlainValues{{"pixels", Array{{DType::kU8, {1, 2}}, "\x01\x02"}},
                                               {"n", int64_t{10}},
                                               {"scale", HUGE_VAL},
                                               {"loud", true},
                                               {"word", std::string("7")},
                                               {"none", {}}}));
  EXPECT_EQ(config.samples.at(1), (PlainValues{{"pixels", Array{{DType::kU8, {1, 2}}, "\x03\x04"}},
                                               {"other", Array{{DType::kI16, {1}}, "\x02\x01"}}}));
  EXPECT_EQ(config.batching.max_size, 32);
  EXPECT_EQ(config.batching.max_wait, absl::Microseconds(1500));
  EXPECT_EQ(config.max_queue, 10);
  EXPECT_EQ(config.keep_warm, 0);
  EXPECT_THAT(config.checkpoint.optional, testing::ElementsAre("cache.*"));
  EXPECT_TRUE(config.checkpoint.allow_non_finite);
}

TEST(ConfigYamlTest, ReadsTheKeysForSpeed) {
  const absl::StatusOr<ModelConfig> parsed = Parse(R"(
precision: INT8
max_workers: 2
inputs: {a: {pad: {dim: 2, value: -1.5}}, b: {pad: {}}}
outputs: {c: {trim: [1, 3]}, d: {trim: 2}}
)");
  ASSERT_THAT(parsed, IsOk());
  const ModelConfig config = ParseModelConfig(ToJson(*parsed)).value();
  EXPECT_EQ(config.precision, Precision::kInt8);
  EXPECT_EQ(config.max_workers, 2);
  EXPECT_EQ(config.inputs.at("a").pad.value_or(Pad()).dim, 2);
  EXPECT_EQ(config.inputs.at("a").pad.value_or(Pad()).value, -1.5);
  EXPECT_EQ(config.inputs.at("b").pad.value_or(Pad{.dim = 0}).dim, 1);
  EXPECT_THAT(config.outputs.at("c").trim, testing::ElementsAre(1, 3));
  EXPECT_THAT(config.outputs.at("d").trim, testing::ElementsAre(2));
  EXPECT_FALSE(ParseModelConfig(ToJson(Parse("optimize: no").value())).value().optimize);
}

TEST(ConfigYamlTest, ReadsFilesAsEditorsSaveThem) {
  EXPECT_EQ(ToJson(Parse("# nothing yet\n").value()), ToJson(ModelConfig()));
  EXPECT_EQ(Parse("\xef\xbb\xbf---\r\nmethod: a\r\nmax_queue: 5\r\n---\r\n").value().method, "a");
  EXPECT_EQ(Parse("batching:").value().batching.max_size, 8);
}

TEST(ConfigYamlTest, AnErrorInAGateIsNotBlamedOnAnotherKeyOfTheSameName) {
  EXPECT_THAT(Parse("outputs: {y: {}}\ngates: [{inputs: {x: [1]}}]").status().message(),
              testing::StartsWith("outputs of gate 1 must be given"));
}

TEST(ConfigYamlTest, AnErrorNamesItsLineAndWhatWasExpected) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"batching:\n  max_sise: 1", "line 2: unknown key 'max_sise' (did you mean 'max_size'?)"},
      {"max_queue: 1\nmax_queue: 2", "line 2: the key 'max_queue' is repeated"},
      {"max_queue: 1.5", "'max_queue' must be a whole number, not '1.5'"},
      {"max_queue: 0", "max_queue must be at least 1"},
      {"batching: {max_wait: 5}", "with its unit"},
      {"batching: 8", "'batching' must be a mapping with any of the keys 'max_size'"},
      {"inputs: {x: {shape: [null, 4]}}", "-1 for any size"},
      {"inputs: {x: {dtype: float33}}", "'float33' is not a dtype"},
      {"inputs: {x: {shape: [-2]}}", "-1 for any size"},
      {"\nsamples: [{x: y.npy}]", "line 2: sample input 'x': no such file"},
      {"samples: [{x: &loop [*loop]}]", "too large or too deep"},
      {"method: a\n---\nmethod: b", "second YAML document"},
      {"method: [", "not valid YAML"},
      {"\nprecision: fp8", "line 2: precision must be fp32, bf16, int8 or auto, not 'fp8'"},
      {"precision: int8\noptimize: false", "fp32 when optimize is false"},
      {"method: a\nmax_streams: -1", "line 2: max_streams must be at least"},
      {"max_workers: -1", "max_workers must be at least 0"},
      {"inputs: {x: {pad: {dim: 0}}}", "dimension 0 holds the rows"},
      {"inputs: {x: {shape: [-1, 4], pad: {}}}", "a dimension that is -1"},
      {"outputs: {y: {trim: 1}}", "with the `pad` of an input"},
      {"just text", "must be a mapping"},
  };
  for (const auto& [text, phrase] : cases) EXPECT_THAT(Parse(text), IsInvalid(phrase));
}

}  // namespace
}  // namespace torchd::test
