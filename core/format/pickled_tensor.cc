#include "core/format/pickled_tensor.h"

#include <algorithm>
#include <array>
#include <span>
#include <stdexcept>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace torchd {
namespace {

using Type = PickleNode::Type;
using Nodes = std::span<const PickleNode* const>;

struct StorageClass {
  std::string_view name;
  std::optional<DType> dtype;
  int64_t element_size;
};

constexpr std::array<StorageClass, 19> kStorageClasses = {{
    {"FloatStorage", DType::kF32, 4},        {"DoubleStorage", DType::kF64, 8},
    {"HalfStorage", DType::kF16, 2},         {"BFloat16Storage", DType::kBF16, 2},
    {"LongStorage", DType::kI64, 8},         {"IntStorage", DType::kI32, 4},
    {"ShortStorage", DType::kI16, 2},        {"CharStorage", DType::kI8, 1},
    {"ByteStorage", DType::kU8, 1},          {"BoolStorage", DType::kBool, 1},
    {"ComplexFloatStorage", DType::kC64, 8}, {"ComplexDoubleStorage", DType::kC128, 16},
    {"UntypedStorage", DType::kU8, 1},       {"_UntypedStorage", DType::kU8, 1},
    {"QInt8Storage", std::nullopt, 1},       {"QUInt8Storage", std::nullopt, 1},
    {"QInt32Storage", std::nullopt, 4},      {"QUInt4x2Storage", std::nullopt, 1},
    {"QUInt2x4Storage", std::nullopt, 1},
}};

Nodes ItemsOf(const PickleNode* node) {
  return node != nullptr && node->type == Type::kList ? Nodes(node->items) : Nodes();
}

const PickleNode& At(Nodes nodes, size_t index) {
  if (index >= nodes.size()) throw std::invalid_argument("an argument is missing");
  return *nodes[index];
}

int64_t IntegerIn(const PickleNode& node) {
  if (node.type != Type::kInt && node.type != Type::kBool)
    throw std::invalid_argument("an argument is not a number");
  return node.integer;
}

// The arguments are storage, offset, sizes, strides; from version 2 also requires_grad, hooks; in
// version 3 a dtype; and last, perhaps, a dict of flags.
std::optional<PickledTensor> Rebuild(Nodes arguments, int version) {
  const std::optional<PickledStorage> storage = StorageIn(At(arguments, 0));
  if (!storage || !storage->dtype) return std::nullopt;
  // Not a nested initializer: GCC 15 destroys one twice if a later member throws.
  PickledTensor tensor{.storage_key = storage->key};
  StridedView& view = tensor.view;
  view.dtype = *storage->dtype;
  view.offset = IntegerIn(At(arguments, 1));
  view.sizes = ShapeIn(At(arguments, 2));
  view.strides = ShapeIn(At(arguments, 3));
  tensor.requires_grad = version > 1 && IntegerIn(At(arguments, 4)) != 0;
  if (__builtin_add_overflow(view.offset, storage->first_element, &view.offset))
    throw std::invalid_argument("its offset is too large");
  if (version == 3) {
    const absl::StatusOr<DType> dtype = ParseDType(At(arguments, 6).text.substr(0, 64));
    if (!dtype.ok() || BitWidth(*dtype) == 6) return std::nullopt;
    view.dtype = *dtype;
  }
  view.element_size = std::max(BitWidth(view.dtype) / 8, 1);
  const Nodes flags = arguments.back()->type == Type::kDict ? arguments.back()->items : Nodes();
  for (size_t i = 0; i + 1 < std::min<size_t>(flags.size(), 8); i += 2) {
    view.conjugated |= flags[i]->text == "conj" && flags[i + 1]->integer != 0;
    view.negated |= flags[i]->text == "neg" && flags[i + 1]->integer != 0;
  }
  return tensor;
}

std::optional<PickledTensor> Unwrap(std::string_view callee, Nodes arguments, int depth);

// A placement is an object of its class, such as Partial.
bool HasPartialPlacement(const PickleNode* spec) {
  const PickleNode* const placements = spec != nullptr ? spec->Attribute("placements") : nullptr;
  return placements == nullptr ||
         std::ranges::any_of(placements->items, [](const PickleNode* placement) {
           return !placement->Callee().ends_with("Shard") &&
                  !placement->Callee().ends_with("Replicate");
         });
}

// The arguments are a function, the class, the function's own arguments, and the attributes.
std::optional<PickledTensor> WholeDTensor(Nodes arguments, int depth) {
  const PickleNode object{.state = &At(arguments, 3)};
  const PickleNode* const local = object.Attribute("_local_tensor");
  if (local == nullptr || HasPartialPlacement(object.Attribute("_spec"))) return std::nullopt;
  std::optional<PickledTensor> tensor =
      Unwrap(local->Callee(), ItemsOf(local->arguments), depth + 1);
  return tensor && tensor->view.sizes == ShapeIn(At(ItemsOf(&At(arguments, 2)), 2)) ? tensor
                                                                                    : std::nullopt;
}

std::optional<PickledTensor> Unwrap(std::string_view callee, Nodes arguments, int depth) {
  if (depth > 8) throw std::invalid_argument("it wraps itself");
  if (callee == "torch._tensor._rebuild_from_type_v2" &&
      At(arguments, 1).text.starts_with("torch.distributed."))
    return At(arguments, 1).text.ends_with(".DTensor") ? WholeDTensor(arguments, depth)
                                                       : std::nullopt;
  if (callee == "torch._utils._rebuild_tensor") return Rebuild(arguments, 1);
  if (callee == "torch._utils._rebuild_tensor_v2") return Rebuild(arguments, 2);
  if (callee == "torch._utils._rebuild_tensor_v3") return Rebuild(arguments, 3);
  // A subclass, or a tensor with Python attributes: the function, the class, its arguments.
  if (callee == "torch._tensor._rebuild_from_type_v2" ||
      callee == "torch._tensor._rebuild_from_type")
    return Unwrap(At(arguments, 0).text, ItemsOf(&At(arguments, 2)), depth + 1);
  const bool is_parameter = callee.starts_with("torch._utils._rebuild_parameter") ||
                            callee == "torch.nn.parameter.Parameter";
  if (!is_parameter && callee != "torch._utils._rebuild_device_tensor_from_cpu_tensor")
    return std::nullopt;
  const PickleNode& inner = At(arguments, 0);
  std::optional<PickledTensor> tensor = Unwrap(inner.Callee(), ItemsOf(inner.arguments), depth + 1);
  if (tensor) tensor->requires_grad = IntegerIn(At(arguments, is_parameter ? 1 : 3)) != 0;
  return tensor;
}

}  // namespace

Shape ShapeIn(const PickleNode& node) {
  const PickleNode& tuple = node.Callee() == "torch.Size" ? At(ItemsOf(node.arguments), 0) : node;
  if (tuple.type != Type::kList || tuple.items.size() > kMaxRank)
    throw std::invalid_argument("its sizes or strides are not a short list");
  Shape shape;
  for (const PickleNode* size : tuple.items) shape.push_back(IntegerIn(*size));
  return shape;
}

bool IsDistributedTensor(const PickleNode& node) {
  const Nodes arguments = node.Callee().starts_with("torch._tensor._rebuild_from_type")
                              ? ItemsOf(node.arguments)
                              : Nodes();
  return (arguments.size() > 1 ? std::string_view(arguments[1]->text) : node.Callee())
             .starts_with("torch.distributed.") &&
         (arguments.size() > 1 || node.Callee().ends_with("Tensor"));
}

TensorType PickledTensor::type() const {
  TensorType type{view.dtype, view.sizes};
  if (type.dtype == DType::kF4) {
    if (type.shape.empty()) type.shape.push_back(1);
    type.shape.back() *= 2;
  }
  return type;
}

// The persistent id is ("storage", class, key, device, size), plus a view in old files.
std::optional<PickledStorage> StorageIn(const PickleNode& node) {
  const Nodes id = node.type == Type::kPersistent ? ItemsOf(node.arguments) : Nodes();
  if (id.size() < 5 || id[0]->text != "storage" || id[1]->type != Type::kGlobal)
    return std::nullopt;
  const std::string_view name = std::string_view(id[1]->text).substr(id[1]->text.rfind('.') + 1);
  const auto* found = std::ranges::find(kStorageClasses, name, &StorageClass::name);
  if (found == kStorageClasses.end()) return std::nullopt;
  const Nodes view = id.size() > 5 ? ItemsOf(id[5]) : Nodes();
  return PickledStorage{
      .key = id[2]->type == Type::kInt ? absl::StrCat(id[2]->integer) : id[2]->text.substr(0, 256),
      .dtype = found->dtype,
      .element_size = found->element_size,
      .first_element = view.size() > 1 ? view[1]->integer : 0};
}

absl::StatusOr<std::optional<PickledTensor>> TensorIn(const PickleNode& node) {
  try {
    return Unwrap(node.Callee(), ItemsOf(node.arguments), 0);
  } catch (const std::invalid_argument& error) {
    return InvalidArgument(error.what());
  }
}

}  // namespace torchd
