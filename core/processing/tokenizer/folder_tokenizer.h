// The tokenizer that transformers and sentence-transformers would load from a model's folder.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>

#include "core/base/memo.h"
#include "core/processing/assets.h"
#include "core/processing/tokenizer/tokenizer.h"

namespace torchd {

// Immutable and thread-safe.
struct FolderTokenizer {
  // Whether the assets have any file of a tokenizer, even one that torchd cannot read.
  static bool IsIn(const Assets& assets);
  // Versions with the same files share one Tokenizer through `memo`. May throw.
  FolderTokenizer(const Assets& assets, Memo& memo);

  std::shared_ptr<const Tokenizer> tokenizer;
  Tokenizer::Framing framing;
  bool gives_token_types = false;
  bool marks_subwords = false;  // as WordPiece does, with "##"
  int32_t padding = -1;         // -1 if there is no such token
  int32_t unknown = -1;
  std::set<int32_t> special;  // the ids of the tokens that the settings name
};

}  // namespace torchd
