// transformers' tokenizer classes. Internal to core/processing/tokenizer.
//
// A class takes only the vocabulary from tokenizer.json. It builds the other stages itself, from
// the settings in tokenizer_config.json, and they may differ from those in the file.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/processing/assets.h"

namespace torchd::tokenizer {

struct TokenizerClass {
  std::vector<std::string> names;                     // without "Tokenizer" or "TokenizerFast"
  std::vector<std::string> model_types;               // that use it if no class is named
  std::map<std::string, std::string> special_tokens;  // the defaults, by such as "cls_token"
  bool gives_token_types = false;
  // Replaces the stages in `file`, the contents of a tokenizer.json. `settings` has the text of
  // each special token. May throw.
  void (*rebuild)(const nlohmann::json& settings, nlohmann::json& file) = nullptr;
};

// The class that AutoTokenizer would choose, from tokenizer_config.json and config.json. Null if
// tokenizer.json is to be used as it is. Throws for a class that torchd does not know.
const TokenizerClass* ChooseClass(const nlohmann::json& settings, const nlohmann::json& config);

const TokenizerClass& BertClass();

}  // namespace torchd::tokenizer
