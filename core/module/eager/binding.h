// Converts between a C++ forward()'s types and flat, named values. A detail of register.h.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/module/signature.h"
#include "core/module/value.h"

namespace torchd::internal {

// Describe lists a type's leaves under `name`, Read builds it from them, and Write flattens it.
template <typename T>
struct Binding {
  static_assert(
      !std::is_same_v<T, T>,
      "forward() can take and return at::Tensor, int64_t, double, bool and std::string, "
      "and std::optional, std::vector, std::tuple and std::map<std::string, ...> of them");
};

inline const NamedValue* FindValue(const Values& values, const std::string& name) {
  const auto found = std::ranges::find(values, name, &NamedValue::name);
  return found == values.end() ? nullptr : &*found;
}

inline bool IsGiven(const Values& values, const std::string& name) {
  return std::ranges::any_of(values, [&](const NamedValue& value) {
    return value.name == name ? value.value.index() != 0 : value.name.starts_with(name + ".");
  });
}

inline bool TakeEmptyMark(const Values& values, const std::string& name, size_t& used) {
  const bool found =
      std::ranges::any_of(values, [&](const NamedValue& value) { return MarksEmpty(value, name); });
  used += found ? 1 : 0;
  return found;
}

template <typename T, ValueType Type>
struct LeafBinding {
  static void Describe(const std::string& name, bool optional, std::vector<ValueSpec>& specs) {
    specs.push_back({.name = OrOutput(name), .type = Type, .optional = optional});
  }
  static T Read(const std::string& name, const Values& values, size_t& used) {
    const NamedValue* given = FindValue(values, name);
    ++used;
    if (given != nullptr) {
      if (const T* value = std::get_if<T>(&given->value)) return *value;
      if constexpr (std::is_same_v<T, double>) {
        if (const auto* whole = std::get_if<int64_t>(&given->value)) return static_cast<T>(*whole);
      }
    }
    throw std::invalid_argument("input '" + name + "' is missing");
  }
  static void Write(const std::string& name, T value, Values& values) {
    if constexpr (std::is_same_v<T, at::Tensor>) {
      if (!value.defined()) return values.push_back({OrOutput(name)});
    }
    values.push_back({OrOutput(name), std::move(value)});
  }
};

template <>
struct Binding<at::Tensor> : LeafBinding<at::Tensor, ValueType::kTensor> {};
template <>
struct Binding<int64_t> : LeafBinding<int64_t, ValueType::kInt> {};
template <>
struct Binding<double> : LeafBinding<double, ValueType::kFloat> {};
template <>
struct Binding<bool> : LeafBinding<bool, ValueType::kBool> {};
template <>
struct Binding<std::string> : LeafBinding<std::string, ValueType::kString> {};

template <typename T>
struct Binding<std::optional<T>> {
  static void Describe(const std::string& name, bool /*optional*/, std::vector<ValueSpec>& specs) {
    Binding<T>::Describe(name, true, specs);
  }
  static std::optional<T> Read(const std::string& name, const Values& values, size_t& used) {
    if (IsGiven(values, name)) return Binding<T>::Read(name, values, used);
    used += FindValue(values, name) != nullptr ? 1 : 0;
    return std::nullopt;
  }
  static void Write(const std::string& name, std::optional<T> value, Values& values) {
    if (!value) return values.push_back({OrOutput(name)});
    Binding<T>::Write(name, *std::move(value), values);
  }
};

template <typename T>
struct Binding<std::vector<T>> {
  static void Describe(const std::string& name, bool /*optional*/, std::vector<ValueSpec>& specs) {
    const size_t first = specs.size();
    Binding<T>::Describe(OrOutput(name) + ".*", true, specs);
    for (size_t i = first; i < specs.size(); ++i) specs[i].is_in_list = true;
  }
  static std::vector<T> Read(const std::string& name, const Values& values, size_t& used) {
    std::vector<T> list;
    if (TakeEmptyMark(values, name, used)) return list;
    for (std::string member = ByIndex(name, 0);
         IsGiven(values, member) || FindValue(values, member) != nullptr;
         member = ByIndex(name, list.size())) {
      list.push_back(Binding<T>::Read(member, values, used));
    }
    return list;
  }
  static void Write(const std::string& name, std::vector<T> list, Values& values) {
    for (size_t i = 0; i < list.size(); ++i)
      Binding<T>::Write(ByIndex(name, i), std::move(list[i]), values);
  }
};

template <typename... T>
struct Binding<std::tuple<T...>> {
  static void Describe(const std::string& name, bool optional, std::vector<ValueSpec>& specs) {
    size_t i = 0;
    (Binding<T>::Describe(ByIndex(name, i++), optional, specs), ...);
  }
  static std::tuple<T...> Read(const std::string& name, const Values& values, size_t& used) {
    return [&]<size_t... Index>(std::index_sequence<Index...>) {
      return std::tuple<T...>{Binding<T>::Read(ByIndex(name, Index), values, used)...};
    }(std::index_sequence_for<T...>());
  }
  static void Write(const std::string& name, std::tuple<T...> tuple, Values& values) {
    size_t i = 0;
    std::apply(
        [&](T&... members) {
          (Binding<T>::Write(ByIndex(name, i++), std::move(members), values), ...);
        },
        tuple);
  }
};

template <typename T>
struct Binding<std::map<std::string, T>> {
  static void Describe(const std::string& name, bool /*optional*/, std::vector<ValueSpec>& specs) {
    Binding<T>::Describe(ByKey(name, "*"), true, specs);
  }
  static std::map<std::string, T> Read(const std::string& name, const Values& values,
                                       size_t& used) {
    std::map<std::string, T> map;
    if (TakeEmptyMark(values, name, used)) return map;
    for (const NamedValue& value : values) {
      if (!value.name.starts_with(name + ".")) continue;
      std::string key = value.name.substr(name.size() + 1);
      // A leaf's key may hold dots.
      if (!std::is_constructible_v<Value, T>) key = key.substr(0, key.find('.'));
      if (!map.contains(key)) map.emplace(key, Binding<T>::Read(ByKey(name, key), values, used));
    }
    return map;
  }
  static void Write(const std::string& name, std::map<std::string, T> map, Values& values) {
    for (auto& [key, value] : map) Binding<T>::Write(ByKey(name, key), std::move(value), values);
  }
};

// A result that names its own members, in its own order.
template <>
struct Binding<Values> {
  static void Describe(const std::string& name, bool /*optional*/, std::vector<ValueSpec>& specs) {
    specs.push_back({.name = ByKey(name, "*"), .type = ValueType::kAny, .optional = true});
  }
  static void Write(const std::string& name, Values members, Values& values) {
    for (NamedValue& member : members)
      values.push_back({ByKey(name, member.name), std::move(member.value)});
  }
};

template <typename Method>
struct ForwardBinding;

template <typename Class, typename Result, typename... Arguments>
struct ForwardBinding<Result (Class::*)(Arguments...)> {
  static constexpr size_t kArity = sizeof...(Arguments);

  static void Describe(const std::vector<std::string>& names, std::vector<ValueSpec>& inputs,
                       std::vector<ValueSpec>& outputs) {
    [[maybe_unused]] auto name = names.begin();
    (Binding<std::decay_t<Arguments>>::Describe(*name++, false, inputs), ...);
    Binding<std::decay_t<Result>>::Describe("", false, outputs);
  }

  template <typename Module>
  static Values Call(Module& module, const std::vector<std::string>& names, const Values& inputs) {
    size_t used = 0;
    auto arguments = [&]<size_t... Index>(std::index_sequence<Index...>) {
      return std::tuple<std::decay_t<Arguments>...>{
          Binding<std::decay_t<Arguments>>::Read(names[Index], inputs, used)...};
    }(std::index_sequence_for<Arguments...>());
    if (used != inputs.size())
      throw std::invalid_argument("an input is out of place; number a list's members from 0");
    Values outputs;
    const auto forward = [&](auto&... given) {
      return module.forward(std::forward<Arguments>(given)...);
    };
    Binding<std::decay_t<Result>>::Write("", std::apply(forward, arguments), outputs);
    return outputs;
  }
};

template <typename Class, typename Result, typename... Arguments>
struct ForwardBinding<Result (Class::*)(Arguments...) const>
    : ForwardBinding<Result (Class::*)(Arguments...)> {};

}  // namespace torchd::internal
