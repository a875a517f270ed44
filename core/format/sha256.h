// SHA-256 digests, as 64 lower-case hex digits.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/base/status.h"
#include "core/format/byte_source.h"

struct evp_md_ctx_st;

namespace torchd {

class Sha256 {
 public:
  Sha256();

  void Update(std::string_view bytes);

  // REQUIRES: called once, after the last Update.
  std::string Finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

std::string Sha256Of(std::string_view bytes);
absl::StatusOr<std::string> Sha256Of(const ByteSource& source);

inline bool IsSha256(std::string_view text) {
  return text.size() == 64 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace torchd
