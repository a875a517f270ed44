// Lists and dicts, nested to any depth. Public as `Tree`; see docs/reference/library.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace torchd {

inline constexpr size_t kMaxNesting = 32;

template <typename Leaf>
struct Nested {
  struct Member;
  using List = std::vector<Nested>;
  using Dict = std::vector<Member>;  // in order, as Python's are

  // Null if the value is of another type.
  template <typename T>
  const T* As() const {
    return std::get_if<T>(&value);
  }

  // A dict's member; null if there is none.
  const Nested* Find(std::string_view key) const {
    if (const Dict* dict = As<Dict>()) {
      for (const Member& member : *dict) {
        if (member.key == key) return &member.value;
      }
    }
    return nullptr;
  }

  // Calls `visit` with each member's key, or its index as text, and its value.
  template <typename Visit>
  void ForEachMember(Visit visit) const {
    if (const Dict* dict = As<Dict>()) {
      for (const Member& member : *dict) visit(member.key, member.value);
    } else if (const List* list = As<List>()) {
      for (size_t i = 0; i < list->size(); ++i) visit(std::to_string(i), (*list)[i]);
    }
  }

  // std::monostate is null.
  std::variant<std::monostate, Leaf, int64_t, double, bool, std::string, List, Dict> value;
};

template <typename Leaf>
struct Nested<Leaf>::Member {
  std::string key;
  Nested value;
};

// "a.b" for the member "b" of "a". The root's path is empty.
inline std::string PathTo(const std::string& path, const std::string& key) {
  return path.empty() ? key : path + "." + key;
}

}  // namespace torchd
