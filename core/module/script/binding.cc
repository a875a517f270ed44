#include "core/module/script/binding.h"

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include "ATen/core/jit_type.h"
#include "absl/container/linked_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

using c10::IValue;
using c10::TypeKind;
using c10::TypePtr;

std::string MemberName(const std::string& name, const c10::TupleType& tuple, size_t index) {
  return tuple.schema() ? ByKey(name, tuple.schema()->arguments()[index].name())
                        : ByIndex(name, index);
}

std::span<const c10::Argument> ArgumentsAfterSelf(const c10::FunctionSchema& schema) {
  return std::span(schema.arguments()).subspan(1);
}

std::optional<ValueType> LeafType(const c10::Type& type) {
  switch (type.kind()) {
    case TypeKind::TensorType:
      return ValueType::kTensor;
    case TypeKind::IntType:
      return ValueType::kInt;
    case TypeKind::FloatType:
      return ValueType::kFloat;
    case TypeKind::BoolType:
      return ValueType::kBool;
    case TypeKind::StringType:
      return ValueType::kString;
    case TypeKind::NoneType:
      return ValueType::kNone;
    case TypeKind::AnyType:
    case TypeKind::NumberType:
    case TypeKind::UnionType:
      return ValueType::kAny;
    default:
      return std::nullopt;
  }
}

absl::Status Unsupported(const std::string& name, const c10::Type& type) {
  return Unimplemented(Quote(OrOutput(name)), " has the type ", type.repr_str(),
                       ", which a call cannot carry");
}

absl::Status ListLeaves(const std::string& name, const TypePtr& type, bool optional,
                        std::vector<ValueSpec>& specs) {
  if (const auto* maybe = type->castRaw<c10::OptionalType>()) {
    return ListLeaves(name, maybe->getElementType(), true, specs);
  }
  if (const auto* list = type->castRaw<c10::ListType>()) {
    const size_t first = specs.size();
    absl::Status listed = ListLeaves(OrOutput(name) + ".*", list->getElementType(), true, specs);
    for (size_t i = first; i < specs.size(); ++i) specs[i].is_in_list = true;
    return listed;
  }
  if (const auto* dict = type->castRaw<c10::DictType>()) {
    const TypeKind key = dict->getKeyType()->kind();
    if (key != TypeKind::StringType && key != TypeKind::IntType) return Unsupported(name, *type);
    return ListLeaves(ByKey(name, "*"), dict->getValueType(), true, specs);
  }
  if (const auto* tuple = type->castRaw<c10::TupleType>()) {
    for (size_t i = 0; i < tuple->elements().size(); ++i) {
      ABSL_RETURN_IF_ERROR(
          ListLeaves(MemberName(name, *tuple, i), tuple->elements()[i], optional, specs));
    }
    return absl::OkStatus();
  }
  const std::optional<ValueType> leaf = LeafType(*type);
  if (!leaf) return Unsupported(name, *type);
  specs.push_back(
      {.name = OrOutput(name), .type = *leaf, .optional = optional || leaf == ValueType::kNone});
  return absl::OkStatus();
}

// `type` is the declared one: a tuple's value does not always know its members' names.
absl::Status Flatten(const std::string& name, const IValue& value, TypePtr type, Values& out) {
  if (const auto* maybe = type->castRaw<c10::OptionalType>()) type = maybe->getElementType();
  const auto leaf = [&](Value member) {
    out.push_back({OrOutput(name), std::move(member)});
    return absl::OkStatus();
  };
  if (value.isTensor()) return leaf(value.toTensor().defined() ? Value(value.toTensor()) : Value());
  if (value.isNone()) return leaf({});
  if (value.isInt()) return leaf(value.toInt());
  if (value.isDouble()) return leaf(value.toDouble());
  if (value.isBool()) return leaf(value.toBool());
  if (value.isString()) return leaf(value.toStringRef());
  if (LeafType(*type)) type = value.type();
  if (value.isTuple()) {
    const auto& tuple = type->expectRef<c10::TupleType>();
    for (size_t i = 0; i < tuple.elements().size(); ++i) {
      ABSL_RETURN_IF_ERROR(Flatten(MemberName(name, tuple, i), value.toTupleRef().elements()[i],
                                   tuple.elements()[i], out));
    }
  } else if (value.isList()) {
    for (size_t i = 0; const IValue& member : value.toListRef()) {
      ABSL_RETURN_IF_ERROR(Flatten(ByIndex(name, i++), member, type->containedType(0), out));
    }
  } else if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) {
      if (!item.key().isString() && !item.key().isInt()) return Unsupported(name, *type);
      const std::string key =
          item.key().isInt() ? absl::StrCat(item.key().toInt()) : item.key().toStringRef();
      ABSL_RETURN_IF_ERROR(Flatten(ByKey(name, key), item.value(), type->containedType(1), out));
    }
  } else {
    return Unsupported(name, *type);
  }
  return absl::OkStatus();
}

// The inputs that belong to one argument or container: "x", or "x.0" and "x.1".
using Members = std::vector<const NamedValue*>;

Members Under(const std::string& name, const Members& members) {
  Members found;
  for (const NamedValue* member : members) {
    const std::string& other = member->name;
    if (other.starts_with(name) && (other.size() == name.size() || other[name.size()] == '.')) {
      found.push_back(member);
    }
  }
  return found;
}

// Groups `members` by the index or key after `name`, in the order that they came. A leaf's key may
// hold dots.
absl::linked_hash_map<std::string, Members> ByNextKey(const std::string& name,
                                                      const Members& members,
                                                      const TypePtr& element) {
  const auto* maybe = element->castRaw<c10::OptionalType>();
  const bool is_leaf = LeafType(maybe != nullptr ? *maybe->getElementType() : *element).has_value();
  absl::linked_hash_map<std::string, Members> groups;
  for (const NamedValue* member : members) {
    std::string key = member->name.substr(std::min(name.size() + 1, member->name.size()));
    if (!is_leaf) key = key.substr(0, key.find('.'));
    groups[key].push_back(member);
  }
  return groups;
}

std::optional<int64_t> ParseIndex(const std::string& key) {
  int64_t index = 0;
  if (!absl::SimpleAtoi(key, &index) || absl::StrCat(index) != key) return std::nullopt;
  return index;
}

absl::StatusOr<IValue> Build(const std::string& name, const TypePtr& type, const Members& members);

absl::StatusOr<IValue> BuildLeaf(const NamedValue& input, const TypePtr& type) {
  const auto* integer = std::get_if<int64_t>(&input.value);
  if (integer != nullptr && type->kind() == TypeKind::FloatType)
    return static_cast<double>(*integer);
  IValue value = std::visit(
      []<typename T>(const T& member) {
        if constexpr (std::is_same_v<T, std::monostate>) {
          return IValue();
        } else {
          return IValue(member);
        }
      },
      input.value);
  if (value.isTensor() && type->kind() == TypeKind::TensorType) return value;
  if (value.type()->isSubtypeOf(*type)) return value;
  return BadInput(input.name,
                  absl::StrCat("is ", Describe(input.value), "; expected ", type->repr_str()));
}

absl::StatusOr<IValue> BuildList(const std::string& name, const TypePtr& element,
                                 const Members& members) {
  const auto groups = ByNextKey(name, members, element);
  c10::impl::GenericList list(element);
  list.resize(groups.size(), IValue());
  for (const auto& [key, group] : groups) {
    const std::optional<int64_t> index = ParseIndex(key);
    if (!index || *index < 0 || *index >= std::ssize(groups)) {
      return BadInput(ByKey(name, key), absl::StrCat("is out of place; number the members of ",
                                                     Quote(name), " from 0, without gaps"));
    }
    ABSL_ASSIGN_OR_RETURN(IValue member, Build(ByKey(name, key), element, group));
    list.set(*index, std::move(member));
  }
  return list;
}

absl::StatusOr<IValue> BuildDict(const std::string& name, const c10::DictType& type,
                                 const Members& members) {
  c10::impl::GenericDict dict(type.getKeyType(), type.getValueType());
  for (const auto& [key, group] : ByNextKey(name, members, type.getValueType())) {
    ABSL_ASSIGN_OR_RETURN(IValue member, Build(ByKey(name, key), type.getValueType(), group));
    if (type.getKeyType()->kind() == TypeKind::StringType) {
      dict.insert(key, std::move(member));
    } else if (const std::optional<int64_t> index = ParseIndex(key)) {
      dict.insert(*index, std::move(member));
    } else {
      return BadInput(ByKey(name, key), "needs an integer for its key");
    }
  }
  return dict;
}

absl::StatusOr<IValue> BuildTuple(const std::string& name, const c10::TupleTypePtr& type,
                                  const Members& members) {
  std::vector<IValue> elements;
  Members unused = members;
  for (size_t i = 0; i < type->elements().size(); ++i) {
    const std::string member_name = MemberName(name, *type, i);
    const Members group = Under(member_name, members);
    ABSL_ASSIGN_OR_RETURN(elements.emplace_back(), Build(member_name, type->elements()[i], group));
    for (const NamedValue* used : group) std::erase(unused, used);
  }
  if (!unused.empty())
    return BadInput(unused[0]->name, absl::StrCat("is no member of ", type->repr_str()));
  return c10::ivalue::Tuple::createNamed(std::move(elements), type);
}

absl::StatusOr<IValue> Build(const std::string& name, const TypePtr& type, const Members& members) {
  const NamedValue* whole = members.size() == 1 && members[0]->name == name ? members[0] : nullptr;
  if (const auto* maybe = type->castRaw<c10::OptionalType>()) {
    if (members.empty() || (whole != nullptr && whole->value.index() == 0)) return IValue();
    return Build(name, maybe->getElementType(), members);
  }
  if (whole != nullptr) return BuildLeaf(*whole, type);
  const Members none;
  const Members& elements = members.size() == 1 && MarksEmpty(*members[0], name) ? none : members;
  if (const auto* list = type->castRaw<c10::ListType>())
    return BuildList(name, list->getElementType(), elements);
  if (const auto* dict = type->castRaw<c10::DictType>()) return BuildDict(name, *dict, elements);
  if (const auto tuple = type->cast<c10::TupleType>()) return BuildTuple(name, tuple, members);
  if (!members.empty())
    return BadInput(name, absl::StrCat("is one ", type->repr_str(), ", and has no members"));
  if (type->kind() == TypeKind::NoneType) return IValue();
  return BadInput(name, absl::StrCat("is missing; expected ", type->repr_str()));
}

void AddExamples(const c10::FunctionSchema& schema, const std::vector<IValue>& examples,
                 Signature& signature) {
  const std::span<const c10::Argument> arguments = ArgumentsAfterSelf(schema);
  if (examples.size() != arguments.size()) return;
  Values leaves;
  for (size_t i = 0; i < arguments.size(); ++i) {
    Flatten(arguments[i].name(), examples[i], c10::AnyType::get(), leaves).IgnoreError();
  }
  for (const NamedValue& leaf : leaves) {
    ValueSpec* spec = FindOrAddSpec(signature.inputs, leaf.name);
    if (spec == nullptr || leaf.tensor() == nullptr) continue;
    if (const absl::StatusOr<TensorType> type = TypeOf(*leaf.tensor()); type.ok())
      spec->example = *type;
  }
}

}  // namespace

Signature SignatureOf(const c10::FunctionSchema& schema, const TypePtr& result_type,
                      const std::vector<IValue>& examples) {
  Signature signature{.method = schema.name()};
  absl::Status status;
  for (const c10::Argument& argument : ArgumentsAfterSelf(schema)) {
    const bool has_default = argument.default_value().has_value();
    const absl::Status listed =
        ListLeaves(argument.name(), argument.type(), has_default, signature.inputs);
    // An argument of an unsupported type is harmless if it has a default.
    if (!has_default) status.Update(listed);
  }
  status.Update(ListLeaves("", result_type, false, signature.outputs));
  signature.unsupported_reason = status.message();
  AddExamples(schema, examples, signature);
  return signature;
}

absl::Status BindArguments(const c10::FunctionSchema& schema, const Values& inputs,
                           std::vector<IValue>& stack) {
  Members all;
  all.reserve(inputs.size());
  for (const NamedValue& input : inputs) all.push_back(&input);
  for (const c10::Argument& argument : ArgumentsAfterSelf(schema)) {
    const Members members = Under(argument.name(), all);
    if (const std::optional<IValue>& fallback = argument.default_value();
        members.empty() && fallback) {
      // The method could write to a default that is a list or a tensor.
      const bool is_mutable = fallback->isTensor() || fallback->isList() || fallback->isTuple() ||
                              fallback->isGenericDict();
      stack.push_back(is_mutable ? fallback->deepcopy() : *fallback);
    } else {
      ABSL_ASSIGN_OR_RETURN(stack.emplace_back(), Build(argument.name(), argument.type(), members));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Values> FlattenResult(const TypePtr& type, const IValue& result) {
  Values outputs;
  ABSL_RETURN_IF_ERROR(Flatten("", result, type, outputs));
  return outputs;
}

}  // namespace torchd
