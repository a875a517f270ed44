// Reads R's serialization format as data. Code, environments and the like are passed over.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/base/status.h"

namespace torchd {

// Refers to the bytes that it was read from.
struct RValue {
  enum class Type : uint8_t { kOther, kText, kRaw, kList };

  // Null if there is no such member.
  const RValue* Find(std::string_view name) const;
  // The first string of a character vector; empty for anything else.
  std::string_view FirstText() const;

  Type type = Type::kOther;
  std::string_view bytes;               // of one string, a symbol or a raw vector
  std::optional<double> number;         // the first of a numeric vector
  std::vector<RValue> members;          // of a list, a pairlist or a character vector
  std::vector<std::string_view> names;  // of the members, if they have names
  std::string_view first_class;
};

// `bytes` are an uncompressed RDS file.
absl::StatusOr<RValue> ParseRds(std::string_view bytes);

}  // namespace torchd
