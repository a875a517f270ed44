#include "core/module/script/object_clone.h"

#include <algorithm>
#include <array>
#include <bit>
#include <string_view>
#include <utility>

#include "ATen/core/class_type.h"

namespace torchd {
namespace {

using c10::IValue;

// Calls `visit` on the members of an object, list or dict until it returns false.
template <typename Visit>
bool AllMembers(const IValue& container, const Visit& visit) {
  if (container.isObject()) return std::ranges::all_of(container.toObjectRef().slots(), visit);
  if (container.isList()) return std::ranges::all_of(container.toListRef(), visit);
  const c10::impl::GenericDict dict = container.toGenericDict();
  return std::all_of(dict.begin(), dict.end(),
                     [&](const auto& item) { return visit(item.key()) && visit(item.value()); });
}

bool Identical(const IValue& a, const IValue& b) {
  if (a.isTensor()) return b.isTensor() && a.toTensor().is_same(b.toTensor());
  if (a.isDouble()) {
    return b.isDouble() &&
           std::bit_cast<uint64_t>(a.toDouble()) == std::bit_cast<uint64_t>(b.toDouble());
  }
  if (a.isPtrType()) return b.isPtrType() && a.internalToPointer() == b.internalToPointer();
  return !b.isPtrType() && a == b;
}

bool IsCustomClass(const IValue& value) {
  return value.isObject() && value.toObjectRef().slots().size() == 1 &&
         value.toObjectRef().getSlot(0).isCapsule();
}

}  // namespace

bool IsPackedWeights(const IValue& value) {
  constexpr std::array<std::string_view, 7> kSpaces = {"metal", "mkl",    "mkldnn", "quantized",
                                                       "rnn",   "sparse", "xnnpack"};
  if (!IsCustomClass(value)) return false;
  const std::vector<std::string>& name = value.toObjectRef().type()->name()->atoms();
  return std::ranges::count(kSpaces, name[name.size() - 2]) > 0;
}

IValue ObjectCloner::Clone(const IValue& source) {
  if (source.isTensor()) return tensors_.Clone(source.toTensor());
  const bool is_mutable = source.isObject() || source.isList() || source.isTuple() ||
                          source.isGenericDict() || source.isGenerator();
  if (!is_mutable || IsPackedWeights(source)) return source;
  if (const auto found = clones_.find(source.internalToPointer()); found != clones_.end()) {
    return found->second;
  }
  if (!source.isGenerator() && !IsCustomClass(source)) return CloneContainer(source);
  has_opaque_state_ = true;
  // A C++ class is copied through the __getstate__ and __setstate__ that it was saved with.
  return clones_[source.internalToPointer()] =
             source.isGenerator() ? IValue(source.toGenerator().clone()) : source.deepcopy();
}

IValue ObjectCloner::CloneContainer(const IValue& source) {
  const void* key = source.internalToPointer();
  if (source.isObject()) {
    const c10::intrusive_ptr<c10::ivalue::Object> clone = source.toObjectRef().copy();
    clones_[key] = clone;
    for (size_t i = 0; i < clone->slots().size(); ++i) clone->setSlot(i, Clone(clone->getSlot(i)));
    return clone;
  }
  if (source.isList()) {
    const c10::impl::GenericList clone = source.toList().copy();
    clones_[key] = clone;
    for (size_t i = 0; i < clone.size(); ++i) clone.set(i, Clone(clone.get(i)));
    return clone;
  }
  if (source.isGenericDict()) {
    const c10::impl::GenericDict dict = source.toGenericDict();
    const c10::impl::GenericDict clone(dict.keyType(), dict.valueType());
    clones_[key] = clone;
    for (const auto& item : dict) clone.insert(Clone(item.key()), Clone(item.value()));
    return clone;
  }
  const c10::ivalue::Tuple& tuple = source.toTupleRef();
  std::vector<IValue> elements;
  elements.reserve(tuple.size());
  for (const IValue& element : tuple.elements()) elements.push_back(Clone(element));
  return c10::ivalue::Tuple::createNamed(std::move(elements), tuple.type());
}

IValue DeepClone(const IValue& source) {
  TensorCloner tensors;
  return ObjectCloner(tensors).Clone(source);
}

ObjectWatcher::ObjectWatcher(const ObjectCloner& cloner)
    : has_opaque_state_(cloner.has_opaque_state_) {
  if (has_opaque_state_) return;
  for (const auto& [source, clone] : cloner.clones_) {
    Snapshot& snapshot = snapshots_.emplace_back(Snapshot{.container = clone});
    AllMembers(clone, [&](const IValue& member) {
      snapshot.members.push_back(member);
      return true;
    });
  }
}

bool ObjectWatcher::Changed() const {
  if (has_opaque_state_) return true;
  return !std::ranges::all_of(snapshots_, [](const Snapshot& snapshot) {
    auto before = snapshot.members.begin();
    const auto is_next = [&](const IValue& member) {
      if (before == snapshot.members.end()) return false;
      return Identical(*before++, member);
    };
    return AllMembers(snapshot.container, is_next) && before == snapshot.members.end();
  });
}

}  // namespace torchd
