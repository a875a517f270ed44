#include "core/checkpoint/distributed.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "c10/util/accumulate.h"

#include "core/base/text.h"
#include "core/checkpoint/checkpoint.h"
#include "core/format/distributed_index.h"
#include "core/format/expansion.h"
#include "core/format/file_kind.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

constexpr size_t kMaxBlocks = 16'384;  // of one tensor

struct TensorBlock {
  Shape corner;
  StoredTensor values;
};

bool Overlap(const TensorBlock& a, const TensorBlock& b) {
  for (size_t i = 0; i < a.corner.size(); ++i) {
    if (a.corner[i] >= b.corner[i] + b.values.type.shape[i] ||
        b.corner[i] >= a.corner[i] + a.values.type.shape[i])
      return false;
  }
  return true;
}

// Refuses blocks that do not fill the tensor exactly once.
absl::Status CheckTiling(const TensorType& type, std::span<const TensorBlock> blocks) {
  ABSL_ASSIGN_OR_RETURN(uint64_t unfilled, ByteSize(type.dtype, type.shape));
  for (const TensorBlock& block : blocks) {
    const auto& [dtype, shape] = block.values.type;
    bool fits = dtype == type.dtype && shape.size() == type.shape.size() &&
                block.corner.size() == shape.size();
    for (size_t i = 0; fits && i < shape.size(); ++i)
      fits = block.corner[i] >= 0 && shape[i] <= type.shape[i] - block.corner[i];
    if (!fits || std::any_of(blocks.data(), &block,
                             [&](const TensorBlock& earlier) { return Overlap(earlier, block); }))
      return InvalidArgument("its parts do not fit together");
    unfilled -= block.values.data->size();
  }
  return unfilled == 0 ? absl::OkStatus() : InvalidArgument("some ranks' parts of it are missing");
}

absl::StatusOr<std::string> Assemble(const TensorType& type,
                                     const std::vector<TensorBlock>& blocks) {
  const NoScope no_scope;
  ABSL_ASSIGN_OR_RETURN(const at::Tensor whole,
                        MakeTensor(type, [](std::span<char>) { return absl::OkStatus(); }));
  for (const auto& [corner, values] : blocks) {
    const Shape& shape = values.type.shape;
    ABSL_ASSIGN_OR_RETURN(const at::Tensor part,
                          ReadElements(type.dtype, *values.data, 0, c10::multiply_integers(shape)));
    at::Tensor place = whole;
    for (int64_t i = 0; i < std::ssize(shape); ++i) place = place.narrow(i, corner[i], shape[i]);
    place.copy_(part.view(shape));
  }
  return std::string(BytesOf(whole));
}

// Blocks of whole rows, as FSDP saves, are read in place.
absl::StatusOr<StoredTensor> JoinBlocks(const Shape& shape, std::vector<TensorBlock> blocks) {
  const TensorType type{blocks[0].values.type.dtype, shape};
  std::erase_if(blocks, [](const TensorBlock& block) { return block.values.data->size() == 0; });
  ABSL_RETURN_IF_ERROR(CheckTiling(type, blocks));
  std::ranges::sort(blocks, {}, &TensorBlock::corner);
  std::vector<SharedBytes> rows;
  for (const TensorBlock& block : blocks) {
    if (shape.empty() || std::ranges::equal(std::span(shape).subspan(1),
                                            std::span(block.values.type.shape).subspan(1)))
      rows.push_back(block.values.data);
  }
  if (rows.size() == blocks.size()) return StoredTensor{"", type, Concatenate(std::move(rows))};
  return StoredTensor{"", type, Deferred(*ByteSize(type.dtype, shape), [type, blocks] {
                        return CatchErrors([&] { return Assemble(type, blocks); });
                      })};
}

// Adds `value` to nested dicts. REQUIRES: paths that start alike are added one after another.
void AddAtPath(std::span<const std::string> path, Outline value, Outline& root) {
  Outline* node = &root;
  for (const std::string& key : path) {
    if (node->As<Outline::Dict>() == nullptr) node->value = Outline::Dict();
    auto& dict = std::get<Outline::Dict>(node->value);
    if (dict.empty() || dict.back().key != key) dict.push_back({key});
    node = &dict.back().value;
  }
  *node = std::move(value);
}

}  // namespace

absl::StatusOr<Contents> OpenDistributed(
    const ByteSource& index, std::span<const NamedBytes> files,
    absl::FunctionRef<absl::StatusOr<Contents>(const NamedBytes&)> open) {
  ABSL_ASSIGN_OR_RETURN(const auto values, ReadDistributedIndex(index));
  std::map<std::string, SharedBytes> by_name;
  uint64_t size = 0;
  for (const NamedBytes& file : files) size += (by_name[file.name] = file.bytes)->size();
  Expansion expansion(size);
  Contents whole{.outline = Outline{Outline::Dict()}};
  const auto add = [&](const std::string& name, const DistributedValue& value) -> absl::Status {
    if (value.chunks.empty()) return absl::OkStatus();
    if (value.chunks.size() > kMaxBlocks)
      return InvalidArgument("it has over ", kMaxBlocks, " parts");
    std::vector<TensorBlock> blocks;
    for (const DistributedValue::Chunk& chunk : value.chunks) {
      const SharedBytes file = by_name[chunk.file];
      if (file == nullptr || !CheckRange(*file, chunk.offset, chunk.size).ok())
        return InvalidArgument(Quote(chunk.file), " is missing or truncated");
      ABSL_RETURN_IF_ERROR(expansion.Add(chunk.size));
      absl::StatusOr<Contents> saved = open({chunk.file, Slice(file, chunk.offset, chunk.size)});
      if (!value.shape) {
        // A number or a string becomes metadata. Other objects do not matter.
        if (saved.ok() && saved->outline && saved->tensors.empty())
          AddAtPath(value.path, *saved->outline, *whole.outline);
        return absl::OkStatus();
      }
      if (GuessFileKind(*file) == FileKind::kSafetensors) {
        return InvalidArgument(
            "torchd does not read a distributed checkpoint whose parts are safetensors; ",
            kHowToJoinDistributed);
      }
      if (!saved.ok() || !saved->outline || saved->tensors.size() != 1)
        return InvalidArgument("its part in ", Quote(chunk.file),
                               " is damaged, or is not as torch.save writes a tensor; ",
                               kHowToJoinDistributed);
      ABSL_RETURN_IF_ERROR(expansion.Add(saved->tensors[0].data->size()));
      blocks.push_back({chunk.corner, std::move(saved->tensors[0])});
    }
    ABSL_ASSIGN_OR_RETURN(whole.tensors.emplace_back(),
                          JoinBlocks(*value.shape, std::move(blocks)));
    whole.tensors.back().name = name;
    AddAtPath(value.path, {TensorIndex{whole.tensors.size() - 1}}, *whole.outline);
    return absl::OkStatus();
  };
  for (const auto& [name, value] : values)
    ABSL_RETURN_IF_ERROR(Annotate(add(name, value), Quote(name)));
  return whole;
}

}  // namespace torchd
