#include "server/api/open_inference/tensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "c10/core/CPUAllocator.h"

#include "core/dispatch/call.h"
#include "core/format/floats.h"
#include "core/tensor/convert.h"
#include "proto/datatypes.h"

namespace torchd::oip {
namespace {

constexpr size_t kLengthSize = sizeof(uint32_t);
constexpr size_t kMinAdoptedSize = 16384;

absl::Status FillStrings(std::string_view raw, Tensor& tensor) {
  while (!raw.empty() && tensor.strings.size() <= kMaxInputs) {
    uint32_t length = 0;
    if (raw.size() >= kLengthSize) std::memcpy(&length, raw.data(), kLengthSize);
    if (raw.size() < kLengthSize + length) {
      return InvalidArgument("element ", tensor.strings.size(),
                             " is cut off; each is a 4-byte length and its bytes");
    }
    tensor.strings.emplace_back(raw.substr(kLengthSize, length));
    raw.remove_prefix(kLengthSize + length);
  }
  return CheckCount(tensor, tensor.strings.size());
}

absl::Status CheckRawSize(const Tensor& tensor, size_t given) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(*tensor.dtype, tensor.shape));
  if (size == given) return absl::OkStatus();
  return InvalidArgument("it has ", given, " bytes; expected ", size, " for ",
                         DatatypeName(tensor.dtype), Describe(tensor.shape));
}

double AsScore(const Value& element) {
  if (const auto* whole = std::get_if<int64_t>(&element)) return static_cast<double>(*whole);
  return std::isnan(std::get<double>(element)) ? -HUGE_VAL : std::get<double>(element);
}

}  // namespace

absl::StatusOr<Tensor> StartTensor(std::string_view name, std::string_view datatype,
                                   std::span<const int64_t> shape) {
  Tensor tensor{.name = std::string(name)};
  ABSL_ASSIGN_OR_RETURN(tensor.dtype, ParseDatatype(datatype));
  ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(tensor.dtype.value_or(DType::kU8), shape));
  if (!tensor.dtype && size > kMaxInputs)
    return InvalidArgument("it has ", size, " strings; the limit is ", kMaxInputs);
  tensor.shape.assign(shape.begin(), shape.end());
  return tensor;
}

absl::Status CheckCount(const Tensor& tensor, size_t count) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t wanted, ByteSize(DType::kU8, tensor.shape));
  if (count == wanted) return absl::OkStatus();
  return InvalidArgument("it has ", count, " elements; expected ", wanted, " for the shape ",
                         Describe(tensor.shape));
}

absl::Status Fill(std::string_view raw, Tensor& tensor) {
  if (!tensor.dtype) return FillStrings(raw, tensor);
  ABSL_RETURN_IF_ERROR(CheckRawSize(tensor, raw.size()));
  ABSL_ASSIGN_OR_RETURN(tensor.numbers,
                        MakeTensor({*tensor.dtype, tensor.shape}, [&](std::span<char> bytes) {
                          std::ranges::copy(raw, bytes.begin());
                          return absl::OkStatus();
                        }));
  return absl::OkStatus();
}

absl::Status Adopt(std::string raw, Tensor& tensor) {
  // Bools must be normalised to 0 or 1, and sub-byte dtypes have a different shape in LibTorch.
  if (raw.size() < kMinAdoptedSize || !tensor.dtype || tensor.dtype == DType::kBool ||
      BitWidth(*tensor.dtype) < 8)
    return Fill(raw, tensor);
  ABSL_RETURN_IF_ERROR(CheckRawSize(tensor, raw.size()));
  auto* const bytes = new std::string(std::move(raw));
  c10::DataPtr data(
      bytes->data(), bytes, [](void* owner) { delete static_cast<std::string*>(owner); },
      c10::kCPU);
  tensor.numbers = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage({}, bytes->size(), std::move(data), c10::GetCPUAllocator(), /*resizable=*/true),
      c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(ToScalarType(*tensor.dtype)));
  tensor.numbers.unsafeGetTensorImpl()->set_sizes_contiguous(tensor.shape);
  return absl::OkStatus();
}

void AppendRaw(const Tensor& tensor, std::string& out) {
  if (tensor.dtype) out.append(BytesOf(tensor.numbers));
  for (const std::string& text : tensor.strings) {
    const auto length =
        std::bit_cast<std::array<char, kLengthSize>>(static_cast<uint32_t>(text.size()));
    out.append(length.begin(), length.end()).append(text);
  }
}

size_t RawSize(const Tensor& tensor) {
  size_t size = tensor.dtype ? tensor.numbers.nbytes() : 0;
  for (const std::string& text : tensor.strings) size += kLengthSize + text.size();
  return size;
}

absl::StatusOr<Value> ElementOf(const Tensor& tensor, size_t index) {
  if (!tensor.dtype) return Value(tensor.strings[index]);
  const auto bits = static_cast<unsigned>(BitWidth(*tensor.dtype));
  uint64_t word = 0;
  std::memcpy(&word, &BytesOf(tensor.numbers)[index * bits / 8], bits / 8);
  switch (ClassOf(*tensor.dtype)) {
    case DTypeClass::kBool:
      return Value(word != 0);
    case DTypeClass::kFloat:
      return Value(DecodeFloat(*tensor.dtype, word));
    case DTypeClass::kSigned:
      return Value(static_cast<int64_t>(word << (64 - bits)) >> (64 - bits));
    default:
      if (word <= INT64_MAX) return Value(static_cast<int64_t>(word));
      return InvalidArgument(word, " is too large for an int");
  }
}

absl::StatusOr<Tensor> Gather(std::string name, ValueType type,
                              std::span<const NamedValue> scalars) {
  Tensor tensor{.name = std::move(name), .shape = {std::ssize(scalars)}};
  std::string raw;
  const auto append = [&]<typename Number>(const Number* number) {
    if (number == nullptr) return;
    const auto bytes = std::bit_cast<std::array<char, sizeof(Number)>>(*number);
    raw.append(bytes.begin(), bytes.end());
  };
  for (const NamedValue& scalar : scalars) {
    append(std::get_if<int64_t>(&scalar.value));
    append(std::get_if<double>(&scalar.value));
    append(std::get_if<bool>(&scalar.value));
    if (const auto* text = std::get_if<std::string>(&scalar.value)) tensor.strings.push_back(*text);
  }
  tensor.dtype = DTypeOfScalars(type);
  if (tensor.dtype) {
    ABSL_RETURN_IF_ERROR(Fill(raw, tensor));
  }
  return tensor;
}

std::optional<DType> DTypeOfScalars(ValueType type) {
  if (type == ValueType::kInt) return DType::kI64;
  if (type == ValueType::kFloat) return DType::kF64;
  if (type == ValueType::kBool) return DType::kBool;
  return std::nullopt;
}

absl::StatusOr<Tensor> TopClasses(const Tensor& scores, size_t count, bool by_row,
                                  std::span<const std::string> labels) {
  if (!scores.dtype || scores.dtype == DType::kBool)
    return InvalidArgument("only numbers can be classified");
  by_row = by_row && !scores.shape.empty();
  const size_t rows = by_row ? scores.shape[0] : 1;
  const size_t width = rows == 0 ? 0 : scores.count() / rows;
  count = std::min(count, width);
  Tensor classes{.name = scores.name, .shape = {static_cast<int64_t>(count)}};
  if (by_row) classes.shape.insert(classes.shape.begin(), scores.shape[0]);

  std::vector<Value> row(width);
  std::vector<size_t> order(width);
  for (size_t start = 0; start < rows * width; start += width) {
    for (size_t i = 0; i < width; ++i) {
      ABSL_ASSIGN_OR_RETURN(row[i], ElementOf(scores, start + i));
    }
    std::iota(order.begin(), order.end(), 0);
    std::ranges::partial_sort(order, order.begin() + static_cast<ptrdiff_t>(count), {},
                              [&](size_t i) { return std::pair(-AsScore(row[i]), i); });
    for (const size_t i : std::span(order).first(count)) {
      const auto* whole = std::get_if<int64_t>(&row[i]);
      classes.strings.push_back(absl::StrCat(
          whole != nullptr ? absl::StrCat(*whole) : absl::StrFormat("%f", std::get<double>(row[i])),
          ":", i, i < labels.size() ? ":" + labels[i] : ""));
    }
  }
  return classes;
}

}  // namespace torchd::oip
