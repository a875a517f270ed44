#include "core/checkpoint/weight_norm.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "core/base/text.h"
#include "core/checkpoint/checkpoint.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

// The names of the direction and of the weight, if `length` is the name of a length.
std::optional<std::pair<std::string, std::string>> NamesBeside(const std::string& length) {
  if (const auto weight = Rewrite("*parametrizations.*.original0", "**", length))
    return std::pair(length.substr(0, length.size() - 1) + "1", *weight);
  if (const auto weight = Rewrite("*weight*_g", "*weight*", length))
    return std::pair(*weight + "_v", *weight);
  return std::nullopt;
}

// A length is one number, or has one for each slice of the direction along one dimension.
bool BelongTogether(const TensorType& length, const TensorType& direction) {
  if (ClassOf(length.dtype) != DTypeClass::kFloat ||
      ClassOf(direction.dtype) != DTypeClass::kFloat || BitWidth(direction.dtype) < 16)
    return false;
  const auto fits = [](int64_t own, int64_t other) { return own == 1 || own == other; };
  return length.shape.empty() ||
         (std::ranges::equal(length.shape, direction.shape, fits) &&
          std::ranges::count(length.shape, 1) + 1 >= std::ssize(length.shape));
}

absl::StatusOr<std::string> Fold(const StoredTensor& length, const StoredTensor& direction,
                                 DType dtype) {
  const NoScope no_scope;
  ABSL_ASSIGN_OR_RETURN(const NamedTensors read,
                        ReadTensors({.tensors = {length, direction}}, nullptr));
  const at::Tensor lengths = read[0].second.detach().to(at::kDouble);
  const at::Tensor values = read[1].second.detach().to(at::kDouble);
  const at::Tensor norms = values.square().sum_to_size(lengths.sizes()).sqrt();
  return std::string(BytesOf(Dense(values.mul(lengths.div(norms)).to(ToScalarType(dtype)))));
}

}  // namespace

bool FoldWeightNorms(Contents& dict,
                     absl::FunctionRef<std::optional<DType>(const std::string&, DType)> dtype_of) {
  std::map<std::string, StoredTensor> by_name;
  std::set<std::string> directions;
  for (StoredTensor& length : dict.tensors) {
    const auto names = NamesBeside(length.name);
    if (!names) continue;
    if (by_name.empty()) {
      for (const StoredTensor& tensor : dict.tensors) by_name[tensor.name] = tensor;
    }
    const auto direction = by_name.find(names->first);
    if (direction == by_name.end() || by_name.contains(names->second) ||
        !BelongTogether(length.type, direction->second.type))
      continue;
    const std::optional<DType> dtype = dtype_of(names->second, direction->second.type.dtype);
    if (!dtype) continue;
    const TensorType type{*dtype, direction->second.type.shape};
    const auto fold = [length, values = direction->second, type] {
      return CatchErrors([&] { return Fold(length, values, type.dtype); });
    };
    length = {names->second, type, Deferred(ByteSize(type.dtype, type.shape).value_or(0), fold)};
    directions.insert(names->first);
  }
  return std::erase_if(dict.tensors, [&](const StoredTensor& tensor) {
           return directions.contains(tensor.name);
         }) > 0;
}

}  // namespace torchd
