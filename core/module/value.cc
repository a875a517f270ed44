#include "core/module/value.h"

#include <type_traits>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/module/signature.h"
#include "core/tensor/convert.h"

namespace torchd {
namespace {

// Copies named values to a list whose variant differs only in how it holds a tensor.
template <typename To, typename From, typename FromTensor, typename ToTensor>
absl::StatusOr<std::vector<To>> Convert(const std::vector<From>& from,
                                        absl::StatusOr<ToTensor> (*convert)(const FromTensor&)) {
  std::vector<To> result;
  result.reserve(from.size());
  for (const From& named : from) {
    auto& to = result.emplace_back(To{.name = named.name, .kind = named.kind}).value;
    const auto assign = [&]<typename T>(const T& value) -> absl::Status {
      if constexpr (std::is_same_v<T, FromTensor>) {
        ABSL_ASSIGN_OR_RETURN(to, convert(value));
      } else {
        to = value;
      }
      return absl::OkStatus();
    };
    if (const absl::Status status = std::visit(assign, named.value); !status.ok()) {
      return Annotate(status, Quote(named.name));
    }
  }
  return result;
}

}  // namespace

std::string Describe(const Value& value) {
  if (const auto* tensor = std::get_if<at::Tensor>(&value)) {
    if (const absl::StatusOr<TensorType> type = TypeOf(*tensor); type.ok()) return Describe(*type);
  }
  return Describe(ValueSpec{.type = static_cast<ValueType>(value.index())});
}

absl::StatusOr<Values> FromPlain(const PlainValues& plain) {
  return Convert<NamedValue>(plain, ToTensor);
}

absl::StatusOr<PlainValues> ToPlain(const Values& values) {
  return Convert<NamedPlainValue>(values, ToArray);
}

}  // namespace torchd
