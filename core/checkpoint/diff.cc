#include "core/checkpoint/diff.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "core/base/text.h"
#include "core/checkpoint/checkpoint.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

constexpr int64_t kElementsAtOnce = int64_t{1} << 18U;

absl::StatusOr<bool> SameBytes(const ByteSource& a, const ByteSource& b) {
  if (a.size() != b.size()) return false;
  std::string from_a;
  std::string from_b;
  for (uint64_t offset = 0; offset < a.size() && from_a == from_b; offset += kChunkSize) {
    from_a.resize(std::min<uint64_t>(kChunkSize, a.size() - offset));
    from_b.resize(from_a.size());
    ABSL_RETURN_IF_ERROR(a.ReadAt(offset, from_a));
    ABSL_RETURN_IF_ERROR(b.ReadAt(offset, from_b));
  }
  return from_a == from_b;
}

int64_t ElementsIn(const StoredTensor& tensor) {
  return static_cast<int64_t>(tensor.data->size() * 8 / BitWidth(tensor.type.dtype));
}

bool HaveLikeRows(const Shape& a, const Shape& b) {
  return a.size() == b.size() &&
         (a.empty() || std::ranges::equal(std::span(a).subspan(1), std::span(b).subspan(1)));
}

// Nullopt if the tensors are identical.
absl::StatusOr<std::optional<Distance>> Compare(const StoredTensor& before,
                                                const StoredTensor& after) {
  if (before.type == after.type) {
    ABSL_ASSIGN_OR_RETURN(const bool same, SameBytes(*before.data, *after.data));
    if (same) return std::nullopt;
  }
  Distance distance;
  if (!HaveLikeRows(before.type.shape, after.type.shape)) return distance;
  const int64_t elements = std::min(ElementsIn(before), ElementsIn(after));
  for (int64_t first = 0; first < elements; first += kElementsAtOnce) {
    const int64_t count = std::min(kElementsAtOnce, elements - first);
    ABSL_ASSIGN_OR_RETURN(const at::Tensor from,
                          ReadElements(before.type.dtype, *before.data, first, count));
    ABSL_ASSIGN_OR_RETURN(const at::Tensor to,
                          ReadElements(after.type.dtype, *after.data, first, count));
    distance.Add(from, to);
  }
  return distance;
}

}  // namespace

absl::StatusOr<WeightsDiff> DiffWeights(const Contents& before, const Contents& after) {
  std::map<std::string, std::pair<const StoredTensor*, const StoredTensor*>> pairs;
  for (const StoredTensor& tensor : before.tensors) pairs[tensor.name].first = &tensor;
  for (const StoredTensor& tensor : after.tensors) pairs[tensor.name].second = &tensor;
  WeightsDiff diff;
  for (const auto& [name, pair] : pairs) {
    const auto [from, to] = pair;
    absl::StatusOr<std::optional<Distance>> distance = std::optional(Distance());
    if (from != nullptr && to != nullptr)
      distance = CatchErrors([&] { return Compare(*from, *to); });
    ABSL_RETURN_IF_ERROR(Annotate(distance.status(), "tensor " + Quote(name)));
    if (!distance->has_value()) {
      ++diff.unchanged;
      continue;
    }
    TensorChange& change =
        diff.tensors.emplace_back(TensorChange{.name = name, .distance = **distance});
    if (from != nullptr) change.before = from->type;
    if (to != nullptr) change.after = to->type;
  }
  return diff;
}

std::vector<TextChange> DiffTexts(const Metadata& before, const Metadata& after) {
  std::map<std::string, TextChange> all;
  for (const auto& [key, value] : before) all[key].before = value;
  for (const auto& [key, value] : after) all[key].after = value;
  std::vector<TextChange> changes;
  for (auto& [key, change] : all) {
    change.key = key;
    if (change.before != change.after) changes.push_back(std::move(change));
  }
  return changes;
}

}  // namespace torchd
