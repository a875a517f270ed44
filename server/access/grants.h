// The access file: who may do what. docs/reference/security.md describes it.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/status.h"

namespace torchd {

// A set of roles. A call names several, and any one of them is enough. Admin is always enough.
using Roles = uint32_t;

namespace role {
inline constexpr Roles kPredict = 1;
inline constexpr Roles kRead = 2;
inline constexpr Roles kPush = 4;
inline constexpr Roles kAdmin = 8;
inline constexpr Roles kOperate = kRead | kPush | kAdmin;
inline constexpr Roles kAny = kPredict | kOperate;

inline constexpr std::array<std::pair<std::string_view, Roles>, 4> kNames = {
    {{"predict", kPredict}, {"read", kRead}, {"push", kPush}, {"admin", kAdmin}}};
}  // namespace role

inline constexpr size_t kMinTokenSize = 16;

struct Grant {
  std::string name;
  // At most one of these is set. With neither, the grant is for anyone.
  std::string token_sha256;
  std::string certificate;
  Roles roles = 0;
  std::vector<std::string> models;  // empty for all

  bool operator==(const Grant&) const = default;
};

using Grants = std::vector<Grant>;

// Errors give line numbers but never quote the file, because any word in it may be a token.
absl::StatusOr<Grants> ReadGrants(const std::filesystem::path& file, bool has_client_certificates);

}  // namespace torchd
