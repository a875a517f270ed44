#include "core/checkpoint/fragments.h"

#include <algorithm>

#include "absl/strings/match.h"

#include "core/base/text.h"

namespace torchd {

std::string DescribeFragment(std::string_view file_name, const Contents& contents) {
  const auto has_key = [&](const char* key) {
    return contents.outline && contents.outline->Find(key) != nullptr;
  };
  const auto has_tensor = [&](const char* pattern) {
    return std::ranges::any_of(contents.tensors, [&](const StoredTensor& tensor) {
      return MatchesPattern(pattern, tensor.name);
    });
  };
  const auto placeholders = std::ranges::count(
      contents.tensors, Shape{0}, [](const StoredTensor& tensor) { return tensor.type.shape; });
  constexpr const char* kJoinZero =
      "; run `python zero_to_fp32.py CHECKPOINT_FOLDER OUT_FOLDER`, or train with "
      "stage3_gather_16bit_weights_on_model_save";
  if (has_tensor("*fp32_flat_groups*") || has_tensor("*single_partition_of_fp32_groups*"))
    return std::string("it is one rank's partition from DeepSpeed's ZeRO") + kJoinZero;
  if (has_tensor("*_flat_param"))
    return "it has FSDP's flat parameters; save get_model_state_dict(model, "
           "options=StateDictOptions(full_state_dict=True))";
  if (placeholders > 0 && 4 * placeholders >= std::ssize(contents.tensors))
    return std::string(
               "it has empty placeholders for its weights, as DeepSpeed's ZeRO-3 saves them") +
           kJoinZero;
  if (MatchesPattern("*-0*-of-0*", file_name) && !absl::StrContains(file_name, "-of-00001"))
    return "it is one shard of a checkpoint; give the folder, or its .index.json";
  if (MatchesPattern("*mp_rank_*", file_name) || MatchesPattern("*consolidated.0*", file_name))
    return "it may be one rank's part of a model-parallel checkpoint; join the parts with the "
           "trainer's own converter";
  if (has_key("param_groups") && has_key("state"))
    return "it is an optimizer's state; give the file that has model.state_dict()";
  return "";
}

}  // namespace torchd
