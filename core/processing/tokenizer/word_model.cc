#include "core/processing/tokenizer/word_model.h"

#include "absl/strings/str_format.h"

#include "core/base/text.h"
#include "core/processing/tokenizer/unicode.h"

namespace torchd::tokenizer {
namespace {

// Ids may leave gaps, but not so many that a table by id would be huge.
constexpr size_t kMaxUnusedIds = 1 << 20;

}  // namespace

Vocabulary::Vocabulary(const nlohmann::json& json) : size_(static_cast<int32_t>(json.size())) {
  if (!json.is_structured()) Reject("its vocab must be a map or a list");
  const auto add = [&](const std::string& token, int64_t id) {
    if (id < 0 || std::cmp_greater(id, json.size() + kMaxUnusedIds))
      Reject("the id of ", Quote(token), " is out of range");
    if (id >= std::ssize(texts_)) texts_.resize(id + 1);
    texts_[id] = token;
    trie_.Set(FromUtf8(token), static_cast<int32_t>(id));
  };
  for (auto entry = json.begin(); entry != json.end(); ++entry) {
    if (json.is_array()) {
      add(entry->at(0).get_ref<const std::string&>(), std::ssize(texts_));
    } else {
      add(entry.key(), entry->is_number_integer() ? entry->get<int64_t>() : -1);
    }
  }
}

int32_t Vocabulary::Find(std::string_view token) const { return trie_.Find(FromUtf8(token)); }

std::string_view Vocabulary::TextOf(int32_t id) const {
  return id >= 0 && id < std::ssize(texts_) ? std::string_view(texts_[id]) : "";
}

std::vector<int32_t> Vocabulary::BytesOf(std::u32string_view codes) const {
  std::string bytes;
  for (const char32_t code : codes) AppendUtf8(code, bytes);
  std::vector<int32_t> ids;
  for (const unsigned char byte : bytes) {
    if (ids.emplace_back(Find(absl::StrFormat("<0x%02X>", byte))) == Trie::kNone) return {};
  }
  return ids;
}

std::unique_ptr<const WordModel> WordModel::Read(const nlohmann::json& json) {
  // Early files do not name the type.
  const char* const likely = json.contains("merges")                      ? "BPE"
                             : json.at("vocab").is_array()                ? "Unigram"
                             : json.contains("continuing_subword_prefix") ? "WordPiece"
                                                                          : "WordLevel";
  const auto type = JsonOr<std::string>(json, "type", likely);
  if (type == "WordPiece") return ReadWordPiece(json);
  if (type == "Unigram") return ReadUnigram(json);
  if (type == "BPE") return ReadBpe(json);
  Reject("torchd has no model ", Quote(type));
}

}  // namespace torchd::tokenizer
