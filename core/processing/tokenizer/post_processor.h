// A tokenizer's last stage, which adds tokens such as "[CLS]" around one text or a pair. Internal
// to core/processing/tokenizer.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/processing/assets.h"

namespace torchd::tokenizer {

struct PostProcessor {
  // A special token, or the place of a text's tokens.
  struct Slot {
    int text = -1;  // 0 or 1; -1 for a special token
    int32_t id = 0;
    int32_t type = 0;
  };

  // From tokenizer.json's `post_processor`, which may be null. `id_of` looks up a special token
  // whose id the JSON leaves out. Throws for a type that is unknown.
  void Read(const nlohmann::json& json, const std::function<int32_t(const std::string&)>& id_of);

  std::vector<Slot> single = {{.text = 0}};
  std::vector<Slot> pair = {{.text = 0}, {.text = 1, .type = 1}};
  bool trims_offsets = false;      // so that they leave out a token's spaces
  bool keeps_first_space = false;  // which the pre-tokenizer added
};

}  // namespace torchd::tokenizer
