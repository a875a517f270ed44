#include "tests/fuzz/parsers.h"

#include <fstream>

#include "absl/log/absl_check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_split.h"
#include "caffe2/serialize/inline_container.h"

#include "core/base/text.h"
#include "core/base/units.h"
#include "core/checkpoint/open.h"
#include "core/config/config_json.h"
#include "core/format/array_file.h"
#include "core/format/array_json.h"
#include "core/format/safetensors_file.h"
#include "core/format/torch_save.h"
#include "core/module/aoti/size_expression.h"
#include "core/module/aoti/wrapper_source.h"
#include "core/module/call_spec.h"
#include "core/module/program/expression.h"
#include "core/module/program/served_program.h"
#include "core/processing/image/decode.h"
#include "core/processing/image/recipe.h"
#include "core/processing/tokenizer/folder_tokenizer.h"
#include "core/store/records.h"
#include "core/tensor/errors.h"
#include "server/access/address.h"
#include "server/access/grants.h"
#include "server/api/open_inference/infer_json.h"
#include "server/bucket/envelope.h"
#include "server/config/config_yaml.h"
#include "server/http/encoding.h"
#include "server/triton/config.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

// Larger sizes are valid, but only slow the fuzzer down.
constexpr uint64_t kMaxBytesRead = 1U << 16U;

SharedBytes BytesOf(std::string_view input) { return StringSource(std::string(input)); }

absl::StatusOr<std::string> AnyFile(const std::string& /*name*/) { return "[[1, 2], [3, 4]]"; }

// Reads the tensors, and writes them out as a download does.
absl::Status ReadThrough(absl::StatusOr<Contents> contents) {
  ABSL_RETURN_IF_ERROR(contents.status());
  uint64_t total = 0;
  for (const StoredTensor& tensor : contents->tensors) {
    ABSL_CHECK(ByteSize(tensor.type.dtype, tensor.type.shape).value() == tensor.data->size());
    total += std::min(tensor.data->size(), kMaxBytesRead);
  }
  if (total >= kMaxBytesRead) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const SharedBytes written, WriteSafetensors(*std::move(contents)));
  return ReadAll(*written).status();
}

absl::Status Checkpoint(std::string_view input) {
  return ReadThrough(OpenCheckpoint({{NamedBytes{"file", BytesOf(input)}}}));
}

// The pickle of a torch.save archive on its own, so that no offset or checksum rejects a mutation.
absl::Status Pickled(std::string_view input) {
  return ReadThrough(ReadTorchSave([&](const std::string& name) -> absl::StatusOr<SharedBytes> {
    if (name == "data.pkl") return BytesOf(input);
    return BytesOf(name == "byteorder" ? "little" : std::string(96, '\1'));
  }));
}

// The input is only the JSON header. This adds its length, and as much data as the seeds describe.
absl::Status SafetensorsJson(std::string_view input) {
  const uint64_t size = input.size();
  const std::string file =
      std::string(reinterpret_cast<const char*>(&size), sizeof size).append(input).append(96, '\1');
  return ReadThrough(ReadSafetensors(BytesOf(file)));
}

absl::Status Index(std::string_view input) { return ReadShardIndex(*BytesOf(input)).status(); }

absl::Status ArrayFile(std::string_view input) {
  const auto wanted = static_cast<DType>(input.size() % kDTypeCount);
  ArrayFromFileContents(input, wanted).IgnoreError();
  ABSL_ASSIGN_OR_RETURN(const Array array, ArrayFromFileContents(input, std::nullopt));
  ABSL_CHECK(ByteSize(array.type.dtype, array.type.shape).value() == array.data.size());
  return absl::OkStatus();
}

// A config that is accepted must survive a round trip through the store.
absl::Status CheckStorable(const absl::StatusOr<ModelConfig>& config) {
  ABSL_RETURN_IF_ERROR(config.status());
  const std::string stored = ToJson(*config);
  const ModelConfig read = ParseModelConfig(stored).value();
  ABSL_CHECK_EQ(ToJson(read), stored);
  ABSL_CHECK(read.declared == config->declared);
  return absl::OkStatus();
}

absl::Status Yaml(std::string_view input) {
  return CheckStorable(ParseConfigYaml(std::string(input), AnyFile));
}

absl::Status Pbtxt(std::string_view input) {
  ABSL_ASSIGN_OR_RETURN(const TritonConfig config, ParseTritonConfig(input, "m", AnyFile));
  return CheckStorable(ParseConfigYaml("", AnyFile, config.base));
}

absl::Status AccessFile(std::string_view input) {
  // It names other files, and a made-up name must not reach outside the folder.
  if (input.find_first_of("/\\") != std::string_view::npos) return absl::CancelledError();
  static const TempFolder folder;
  std::ofstream(folder.path() / "token") << "0123456789abcdef0123\n";
  std::ofstream(folder.path() / "access.yaml") << input;
  return ReadGrants(folder.path() / "access.yaml", true).status();
}

class UnsentCall : public oip::InferCall {
  absl::Status CheckOutputs(std::span<const oip::Tensor> /*outputs*/) const override {
    return absl::OkStatus();
  }
  void Respond(absl::StatusOr<PredictResponse> /*response*/) override {}
};

// Binary data follows the first zero byte.
absl::Status RestBody(std::string_view input) {
  HttpRequest request{.body = std::string(input)};
  if (const size_t end = input.find('\0'); end != std::string_view::npos) {
    request.body.erase(end, 1);
    request.headers.emplace(kJsonLengthHeader, std::to_string(end));
  }
  UnsentCall call;
  ReplyForm form;
  return DecodeInfer(request, call, form);
}

absl::Status Compressed(std::string_view input) {
  HttpRequest request{.headers = {{"content-encoding", input.size() % 2 == 0 ? "gzip" : "deflate"}},
                      .body = std::string(input)};
  ABSL_RETURN_IF_ERROR(Decompress(request, kMaxBytesRead));
  ABSL_CHECK_LE(request.body.size(), kMaxBytesRead);
  return absl::OkStatus();
}

// Sizes, times, addresses, URL paths, and names with their patterns.
absl::Status Word(std::string_view input) {
  ABSL_CHECK(IsUtf8(Printable(input)) && IsUtf8(Quote(input)));
  const std::string_view half = input.substr(0, input.size() / 2);
  const std::string_view rest = input.substr(half.size());
  ABSL_CHECK(!NaturalLess(half, rest) || !NaturalLess(rest, half));
  ABSL_CHECK_EQ(Rewrite(half, half, rest).has_value(), MatchesPattern(half, rest));
  const std::array read = {ParseSize(input).has_value(), ParseTime(input).has_value(),
                           ParseDType(input).ok(), Address::Parse(input).ok(),
                           SegmentsOf(input).size() > 1};
  return std::ranges::count(read, true) > 0 ? absl::OkStatus() : absl::InvalidArgumentError("");
}

absl::Status StoreRecord(std::string_view input) {
  const std::array read = {ParseVersionRecord(input).ok(), ParseEvent(input).ok(),
                           ParseModelConfig(input).ok(), ParseEnvelope(input).ok()};
  return std::ranges::count(read, true) > 0 ? absl::OkStatus() : ParseManifest(input).status();
}

absl::Status PackageSource(std::string_view input) {
  return CatchErrors([&] { return ReadWrapperSource(input).status(); });
}

absl::Status PackageSizes(std::string_view input) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<SizeExpression> sizes, ParseSizeExpressions(input));
  for (const SizeExpression& size : sizes) {
    for (const int64_t value : {int64_t{0}, int64_t{1}, std::numeric_limits<int64_t>::max()}) {
      Symbols symbols;
      for (const std::string& name : size.symbols) symbols[name] = value;
      size.evaluate(symbols);
    }
  }
  return absl::OkStatus();
}

// A program's JSON, then a zero byte and the listing of its weights. This makes an archive of them,
// so that no checksum rejects a mutation.
absl::Status Program(std::string_view input) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(input, absl::MaxSplits('\0', 1));
  const std::map<std::string, std::string> members = {
      {"archive_format", "pt2"},
      {"models/model.json", parts.first},
      {"data/weights/model_weights_config.json", parts.second},
      {"data/weights/weight_0", std::string(96, '\1')},
      {"data/weights/weight_1", std::string(96, '\1')},
      {"data/constants/model_constants_config.json", R"({"config": {}})"}};
  std::string file;
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* bytes, size_t size) {
    file.append(static_cast<const char*>(bytes), size);
    return size;
  });
  for (const auto& [name, bytes] : members) writer.writeRecord(name, bytes.data(), bytes.size());
  writer.writeEndOfFile();
  return LoadProgram(*BytesOf(file), c10::kCPU).status();
}

absl::Status ProgramGuard(std::string_view input) {
  return CatchErrors([&] {
    const Expression guard = Expression::Parse(input, [](const Expression::Reference& reference) {
      return Expression::Variable{reference.dimension.value_or(0) % 2, "x"};
    });
    for (const int64_t value : {int64_t{7}, int64_t{0}, std::numeric_limits<int64_t>::min()}) {
      CatchErrors([&] {
        guard.Evaluate(std::array<c10::Scalar, 2>{value, -1});
        return absl::OkStatus();
      }).IgnoreError();
    }
    return absl::OkStatus();
  });
}

absl::Status CheckTokens(const Tokenizer& tokenizer, std::string_view text) {
  if (!IsUtf8(text)) return absl::InvalidArgumentError("");
  const std::vector<Token> tokens = tokenizer.Cut(text);
  for (const Token& token : tokens)
    ABSL_CHECK(token.start <= text.size() && token.end <= text.size());
  const std::span<const Token> all(tokens);
  const size_t limit = text.size() % 16;
  for (const Token& token :
       tokenizer.Frame(std::array{all, all.first(all.size() / 2)}, {limit, limit % 2 == 0}).tokens)
    ABSL_CHECK(IsUtf8(tokenizer.TextOf(token.id)));
  return absl::OkStatus();
}

// A tokenizer.json, a tokenizer_config.json and a text, with zero bytes between them.
absl::Status TokenizerFiles(std::string_view input) {
  std::vector<std::string> parts = absl::StrSplit(input, absl::MaxSplits('\0', 2));
  parts.resize(3);
  const char* const name = input.starts_with('{') ? "tokenizer.json" : "vocab.txt";
  return CatchErrors([&] {
    Memo memo;
    const FolderTokenizer folder(Assets({{name, parts[0]}, {"tokenizer_config.json", parts[1]}}),
                                 memo);
    return CheckTokens(*folder.tokenizer, parts[2]);
  });
}

// A text, for tokenizers that between them have every stage which treats characters differently.
absl::Status TokenizerText(std::string_view input) {
  static const auto* const tokenizers = new std::array{
      Tokenizer(nlohmann::json::parse(R"({"normalizer": {"type": "BertNormalizer"},
          "pre_tokenizer": {"type": "BertPreTokenizer"},
          "added_tokens": [{"content": "<m>", "lstrip": true, "rstrip": true},
                           {"content": " ", "rstrip": true, "single_word": true}],
          "model": {"type": "WordPiece", "vocab": {"[UNK]": 0, "a": 1, "##a": 2, "##ab": 3}}})")),
      Tokenizer(nlohmann::json::parse(R"({"normalizer": {"type": "NFC"},
          "pre_tokenizer": {"type": "ByteLevel"}, "post_processor": {"type": "ByteLevel"},
          "model": {"vocab": {"a": 0, "Ġ": 1, "aa": 2, "Ġa": 3, "?": 4}, "unk_token": "?",
                    "merges": ["a a", "Ġ a"], "fuse_unk": true}})")),
      Tokenizer(nlohmann::json::parse(R"({"normalizer": {"type": "Sequence", "normalizers": [
              {"type": "NFKC"}, {"type": "StripAccents"}, {"type": "Strip"},
              {"type": "Replace", "pattern": {"Regex": " *|b"}, "content": ""}]},
          "pre_tokenizer": {"type": "Metaspace", "replacement": "_"},
          "model": {"unk_id": 0, "byte_fallback": true,
                    "vocab": [["?", 0], ["_a", -1], ["a", -2], ["<0x62>", 0]]}})"))};
  for (const Tokenizer& tokenizer : *tokenizers)
    ABSL_RETURN_IF_ERROR(CheckTokens(tokenizer, input));
  return absl::OkStatus();
}

absl::Status ImageFile(std::string_view input) {
  return CatchErrors([&] {
    const at::Tensor pixels = DecodeImage(input, [](int64_t count) {
      if (std::cmp_greater(count, kMaxBytesRead)) Reject("it is too large to be worth decoding");
    });
    ImageRecipe{.shorter_side = 4, .crop = {{5, 3}}}.Apply(pixels);
    return absl::OkStatus();
  });
}

absl::Status CallSpec(std::string_view input) {
  return CatchErrors([&] {
    return ResultsOf(input).ok() ? ArgumentsOf(input).status() : absl::InvalidArgumentError("");
  });
}

}  // namespace

const std::map<std::string, Parser>& Parsers() {
  static const std::map<std::string, Parser> parsers = {
      {"access", AccessFile},
      {"array", ArrayFile},
      {"call_spec", CallSpec},
      {"checkpoint", Checkpoint},
      {"compressed", Compressed},
      {"image", ImageFile},
      {"index", Index},
      {"package_sizes", PackageSizes},
      {"package_source", PackageSource},
      {"pbtxt", Pbtxt},
      {"pickle", Pickled},
      {"program", Program},
      {"program_guard", ProgramGuard},
      {"record", StoreRecord},
      {"rest", RestBody},
      {"safetensors", SafetensorsJson},
      {"tokenizer_files", TokenizerFiles},
      {"tokenizer_text", TokenizerText},
      {"word", Word},
      {"yaml", Yaml},
  };
  return parsers;
}

}  // namespace torchd::test
