// Reads Python's pickle as data: function calls in it are recorded, never executed.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/format/byte_source.h"

namespace torchd {

// Nodes can be shared, and can form cycles.
struct PickleNode {
  enum class Type : uint8_t {
    kNone,
    kBool,
    kInt,
    kFloat,
    kString,
    kList,        // a tuple too
    kDict,        // `items` alternate between keys and values
    kGlobal,      // `text` is "module.name"
    kCall,        // `items` are the keys and values set on the result
    kPersistent,  // `arguments` is its id
    kOpaque,      // bytes, a set, or an integer beyond 64 bits
  };

  // For kCall, the function's name, such as "collections.OrderedDict"; otherwise empty.
  std::string_view Callee() const {
    return callee != nullptr && callee->type == Type::kGlobal ? callee->text : std::string_view();
  }

  // The value that an object's `state` gives an attribute; null if it gives none.
  const PickleNode* Attribute(std::string_view name) const;

  Type type = Type::kNone;
  int64_t integer = 0;  // also holds a bool
  double real = 0;
  std::string text;
  std::vector<const PickleNode*> items;
  const PickleNode* callee = nullptr;
  const PickleNode* arguments = nullptr;
  const PickleNode* state = nullptr;  // for kCall, the argument of __setstate__
};

struct Pickle {
  Pickle() = default;
  Pickle(Pickle&&) noexcept = default;  // a copy's nodes would point into the original

  std::deque<PickleNode> nodes;
  const PickleNode* root = nullptr;
  uint64_t end = 0;  // the offset after its last byte
};

// Reads one pickle of protocol 1 to 5, which starts at `offset`.
absl::StatusOr<Pickle> ReadPickle(const ByteSource& source, uint64_t offset = 0);

}  // namespace torchd
