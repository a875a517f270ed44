#include "core/format/sha256.h"

#include <openssl/evp.h>

#include "absl/log/absl_check.h"
#include "absl/strings/escaping.h"

namespace torchd {

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  ABSL_CHECK(context_ != nullptr && EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) == 1);
}

void Sha256::Update(std::string_view bytes) {
  ABSL_CHECK(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
}

std::string Sha256::Finish() {
  std::string digest(32, '\0');
  auto* out = reinterpret_cast<unsigned char*>(digest.data());
  ABSL_CHECK(EVP_DigestFinal_ex(context_.get(), out, nullptr) == 1);
  return absl::BytesToHexString(digest);
}

std::string Sha256Of(std::string_view bytes) {
  Sha256 hash;
  hash.Update(bytes);
  return hash.Finish();
}

absl::StatusOr<std::string> Sha256Of(const ByteSource& source) {
  Sha256 hash;
  ABSL_RETURN_IF_ERROR(ForEachChunk(source, [&](std::string_view chunk) {
    hash.Update(chunk);
    return absl::OkStatus();
  }));
  return hash.Finish();
}

}  // namespace torchd
