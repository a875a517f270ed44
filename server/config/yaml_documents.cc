#include "server/config/yaml_documents.h"

#include <sstream>
#include <utility>

#include "absl/strings/str_replace.h"
#include "yaml-cpp/eventhandler.h"

#include "core/base/text.h"

namespace torchd {
namespace {

// Throws for invalid input that yaml-cpp would accept or loop on.
class Guard final : public YAML::EventHandler {
  using Mark = const YAML::Mark&;
  using Text = const std::string&;

  // At a token that cannot start a value, such as a comma, yaml-cpp yields empty documents for
  // ever.
  void OnDocumentStart(Mark mark) override {
    if (std::exchange(start_, mark.pos) == mark.pos)
      throw YAML::ParserException(mark, "stray punctuation");
  }
  void OnDocumentEnd() override {}
  void OnNull(Mark /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnAlias(Mark /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnScalar(Mark mark, Text /*tag*/, YAML::anchor_t /*anchor*/, Text value) override {
    if (!IsUtf8(value)) throw YAML::ParserException(mark, "text that is not UTF-8");
  }
  void OnSequenceStart(Mark /*mark*/, Text /*tag*/, YAML::anchor_t /*anchor*/,
                       YAML::EmitterStyle::value /*style*/) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(Mark /*mark*/, Text /*tag*/, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {}
  void OnMapEnd() override {}

  int start_ = -1;
};

}  // namespace

std::string WithPlainLineEnds(const std::string& text) {
  return IsUtf8(text) ? absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}}) : text;
}

std::vector<YAML::Node> LoadDocuments(const std::string& text) {
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  for (Guard guard; parser.HandleNextDocument(guard);) {
  }
  std::vector<YAML::Node> documents;
  for (const YAML::Node& document : YAML::LoadAll(text)) {
    if (!document.IsNull()) documents.push_back(document);
  }
  return documents;
}

}  // namespace torchd
