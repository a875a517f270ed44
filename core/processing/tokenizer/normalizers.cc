#include "core/processing/tokenizer/normalizers.h"

#include <algorithm>
#include <string>
#include <vector>

#include "core/base/text.h"
#include "core/processing/tokenizer/charsmap.h"
#include "core/processing/tokenizer/pattern.h"
#include "core/processing/tokenizer/unicode.h"

namespace torchd::tokenizer {
namespace {

void Remove(Text& text, bool (*is_unwanted)(char32_t)) {
  if (std::ranges::none_of(text.codes(), is_unwanted)) return;
  text.Rewrite([&](char32_t code, Range origin, Text& result) {
    if (!is_unwanted(code)) result.Add(code, origin);
  });
}

// Goes by code point, so a final sigma is not treated specially.
void Lowercase(Text& text) {
  text.Rewrite([](char32_t code, Range origin, Text& result) {
    result.Add(ToLower(code), origin);
    if (code == U'İ') result.Add(U'\u0307', origin);  // its dot stays
  });
}

int ClassOfEdit(const Edits::Edit& edit) { return CombiningClass(edit.code); }

Edits Decomposed(const Text& text, bool for_compatibility) {
  Edits edits;
  std::vector<Edits::Edit>& list = edits.list;
  list.reserve(text.size());
  for (const char32_t& code : text.codes()) {
    const std::u32string parts = Decomposition(code, for_compatibility);
    edits.Replace(1, parts.empty() ? std::u32string_view(&code, 1) : parts);
  }
  for (auto marks = list.begin(); marks != list.end();) {
    const auto end = std::ranges::find(marks, list.end(), 0, ClassOfEdit);
    if (end - marks > 1) std::ranges::stable_sort(marks, end, {}, ClassOfEdit);
    marks = end == marks ? end + 1 : end;
  }
  return edits;
}

// Unicode's canonical composition.
void Compose(std::vector<Edits::Edit>& list) {
  size_t kept = 0;
  size_t starter = SIZE_MAX;
  for (const Edits::Edit edit : list) {
    const int own_class = ClassOfEdit(edit);
    const bool reaches_starter =
        starter != SIZE_MAX && (starter == kept - 1 || ClassOfEdit(list[kept - 1]) < own_class);
    if (const char32_t composed =
            reaches_starter ? Composition(list[starter].code, edit.code) : 0) {
      list[starter] = {composed, list[starter].taken + edit.taken};
      continue;
    }
    if (own_class == 0) starter = kept;
    list[kept++] = edit;
  }
  list.resize(kept);
}

void ToNormalForm(Text& text, bool for_compatibility, bool composes) {
  if (std::ranges::all_of(text.codes(), [](char32_t code) { return code < 0xA0; })) return;
  Edits edits = Decomposed(text, for_compatibility);
  if (composes) Compose(edits.list);
  edits.ApplyTo(text);
}

Normalizer BertNormalizer(const nlohmann::json& json) {
  const bool lowers = JsonOr(json, "lowercase", true);
  return [cleans = JsonOr(json, "clean_text", true),
          isolates = JsonOr(json, "handle_chinese_chars", true),
          strips = JsonOr(json, "strip_accents", lowers), lowers](Text& text) {
    text.Rewrite([&](char32_t code, Range origin, Text& result) {
      const bool is_layout = code == '\t' || code == '\n' || code == '\r';
      if (cleans && !is_layout && (IsControl(code) || code == U'\uFFFD')) return;
      if (isolates && IsIdeograph(code)) return result.Add(std::u32string{' ', code, ' '}, origin);
      result.Add(cleans && IsSpace(code) ? ' ' : code, origin);
    });
    if (strips) {
      ToNormalForm(text, /*for_compatibility=*/false, /*composes=*/false);
      Remove(text, IsNonSpacingMark);
    }
    if (lowers) Lowercase(text);
  };
}

Normalizer Replacer(const nlohmann::json& json) {
  return [pattern = Pattern(json.at("pattern")),
          content = FromUtf8(json.at("content").get<std::string>())](Text& text) {
    if (text.size() == 0) return;
    Text result;
    uint32_t done = 0;
    for (const Range match : pattern.FindAll(text.codes())) {
      result.Add(text, {done, match.start});
      result.Add(content, text.origin(std::max(match.end, 1U) - 1));
      done = match.end;
    }
    result.Add(text, {done, text.size()});
    text = std::move(result);
  };
}

Normalizer Stripper(const nlohmann::json& json) {
  return [left = JsonOr(json, "strip_left", true),
          right = JsonOr(json, "strip_right", true)](Text& text) {
    Range kept{0, text.size()};
    while (left && kept.size() > 0 && IsSpace(text[kept.start])) ++kept.start;
    while (right && kept.size() > 0 && IsSpace(text[kept.end - 1])) --kept.end;
    text = text.Slice(kept);
  };
}

Normalizer Prepender(const nlohmann::json& json) {
  return [prefix = FromUtf8(json.at("prepend").get<std::string>())](Text& text) {
    if (text.size() == 0) return;
    Text result;
    result.Add(prefix, text.origin(0));
    result.Add(text, {0, text.size()});
    text = std::move(result);
  };
}

}  // namespace

Normalizer ReadNormalizer(const nlohmann::json& json) {
  if (json.is_null()) return [](Text&) {};
  const auto type = json.at("type").get<std::string>();
  if (type == "BertNormalizer") return BertNormalizer(json);
  if (type == "Lowercase") return Lowercase;
  if (type == "Prepend") return Prepender(json);
  if (type == "Replace") return Replacer(json);
  if (type == "Strip") return Stripper(json);
  if (type == "StripAccents") return [](Text& text) { Remove(text, IsMark); };
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return [for_compatibility = type[2] == 'K', composes = type.back() == 'C'](Text& text) {
      ToNormalForm(text, for_compatibility, composes);
    };
  }
  if (type == "Precompiled") {
    return std::bind_front(&Charsmap::Normalize,
                           Charsmap(json.at("precompiled_charsmap").get<std::string>()));
  }
  if (type != "Sequence") Reject("torchd has no normalizer ", Quote(type));
  std::vector<Normalizer> steps;
  for (const nlohmann::json& step : json.at("normalizers")) steps.push_back(ReadNormalizer(step));
  return [steps = std::move(steps)](Text& text) {
    for (const Normalizer& step : steps) step(text);
  };
}

}  // namespace torchd::tokenizer
