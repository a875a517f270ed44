// A vocabulary's tokens, by their code points. Internal to core/processing/tokenizer.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace torchd::tokenizer {

class Trie {
 public:
  using Node = int32_t;
  static constexpr Node kRoot = 0;
  static constexpr int32_t kNone = -1;  // no node, or no value

  struct Match {
    int32_t value = kNone;
    uint32_t size = 0;
  };

  void Set(std::u32string_view key, int32_t value) {
    Node node = kRoot;
    for (const char32_t code : key) {
      const auto [edge, is_new] = children_.try_emplace(EdgeOf(node, code), values_.size());
      if (is_new) values_.push_back(kNone);
      node = edge->second;
    }
    values_[node] = value;
  }

  bool empty() const { return children_.empty(); }

  // The node that `key` leads to. Both it and `from` may be kNone.
  Node Walk(std::u32string_view key, Node from = kRoot) const {
    for (size_t i = 0; i < key.size() && from != kNone; ++i) from = Child(from, key[i]);
    return from;
  }

  int32_t ValueAt(Node node) const { return node == kNone ? kNone : values_[node]; }
  int32_t Find(std::u32string_view key) const { return ValueAt(Walk(key)); }

  // Calls `visit` with a Match for each key that `text` starts with, the shortest first.
  template <typename Visit>
  void ForEachPrefix(std::u32string_view text, Node from, Visit visit) const {
    for (uint32_t size = 1; size <= text.size() && from != kNone; ++size) {
      from = Child(from, text[size - 1]);
      if (const int32_t value = ValueAt(from); value != kNone) visit(Match{value, size});
    }
  }

  Match LongestPrefix(std::u32string_view text, Node from = kRoot) const {
    Match longest;
    ForEachPrefix(text, from, [&](Match match) { longest = match; });
    return longest;
  }

 private:
  static uint64_t EdgeOf(Node node, char32_t code) {
    return (static_cast<uint64_t>(node) << 32U) | code;
  }

  Node Child(Node node, char32_t code) const {
    const auto found = children_.find(EdgeOf(node, code));
    return found != children_.end() ? found->second : kNone;
  }

  absl::flat_hash_map<uint64_t, Node> children_;
  std::vector<int32_t> values_ = {kNone};
};

}  // namespace torchd::tokenizer
