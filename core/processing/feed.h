// Makes a module's inputs from one text or one image.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/module/signature.h"
#include "core/processing/image/recipe.h"
#include "core/processing/tokenizer/folder_tokenizer.h"

namespace torchd {

// The module's inputs are recognised by transformers' names for them. Immutable once it is filled
// in. Its methods may throw.
struct Feed {
  // `pads_itself` is Padding::is_free.
  Feed(const Signature& module, bool pads_itself);

  bool Takes(std::string_view input) const;

  // Throws if the module would not be told where the second text of a pair begins.
  void CheckTakesPairs() const;

  // Each gives one row. The first `prompt_tokens` are left out of the pooling, if the module can.
  Values ForText(const Encoding& encoding, size_t prompt_tokens = 0) const;
  Values ForImage(const at::Tensor& pixels) const;
  // An image for trying the module on.
  at::Tensor BlankImage() const;

  const std::vector<ValueSpec> inputs;
  const bool pads_itself;
  std::string image_input;       // empty if the module takes no image
  int64_t fixed_length = 0;      // texts are padded to this, if the module takes no other length
  bool reads_padding = false;    // the mask must not hide the padding, as for most SigLIP models
  bool has_token_types = false;  // in the model that the module was made from, as far as is known

  std::optional<FolderTokenizer> text;
  std::optional<ImageRecipe> image;
  // sentence-transformers' prompts, by name.
  std::map<std::string, std::string> prompts = {{"query", ""}, {"document", ""}};
  std::string default_prompt;

 private:
  void AddText(const Encoding& encoding, size_t prompt_tokens, Values& values) const;
  void Add(const std::string& name, const at::Tensor& tensor, Values& values) const;
  void RequireAll(const Values& values) const;
};

}  // namespace torchd
