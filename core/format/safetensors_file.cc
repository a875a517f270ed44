#include "core/format/safetensors_file.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "core/base/text.h"
#include "core/format/annotations.h"
#include "core/format/r_layout.h"

namespace torchd {

absl::StatusOr<Contents> ReadSafetensors(const SharedBytes& file) {
  ABSL_ASSIGN_OR_RETURN(SafetensorsHeader header, ReadSafetensorsHeader(*file));
  Contents contents{.metadata = std::move(header.metadata)};
  contents.tensors.reserve(header.entries.size());
  for (auto& [name, type, offset, size] : header.entries)
    contents.tensors.push_back({std::move(name), std::move(type), Slice(file, offset, size)});
  ABSL_RETURN_IF_ERROR(ApplyRLayout(contents));
  ABSL_RETURN_IF_ERROR(ApplyAnnotations(contents));
  return contents;
}

absl::StatusOr<SharedBytes> WriteSafetensors(Contents contents, const WriteOptions& options) {
  const bool for_r = IsFromR(contents.metadata);
  if (for_r) {
    ABSL_RETURN_IF_ERROR(MoveToRLayout(contents, !options.plain_dtypes));
  }
  MoveToAnnotations(contents, options.share_ties && !for_r);
  SafetensorsHeader header{.metadata = std::move(contents.metadata)};
  absl::flat_hash_map<std::string_view, SharedBytes> data;
  for (const StoredTensor& tensor : contents.tensors) {
    if (!data.emplace(tensor.name, tensor.data).second)
      return InvalidArgument("two tensors are named ", Quote(tensor.name));
    header.entries.push_back({tensor.name, tensor.type});
  }
  ABSL_ASSIGN_OR_RETURN(std::string start, LayOutSafetensors(header, /*keep_order=*/for_r));
  std::vector<SharedBytes> pieces = {StringSource(std::move(start))};
  for (const SafetensorsEntry& entry : header.entries) pieces.push_back(data[entry.name]);
  return Concatenate(std::move(pieces));
}

}  // namespace torchd
