#include "server/access/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <array>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/format/byte_source.h"

namespace torchd {
namespace {

using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;

std::unique_ptr<BIO, decltype(&BIO_free)> ReaderOf(const std::string& pem) {
  return {BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free};
}

// Without this callback, OpenSSL would prompt for a password on the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

absl::Status Unusable(const std::filesystem::path& file, std::string_view problem) {
  return InvalidArgument(Quote(file.native()), " ", problem);
}

absl::Status Refused(const std::filesystem::path& file) {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  return Unusable(file, absl::StrCat("cannot be used: ", reason != nullptr ? reason : "?"));
}

absl::StatusOr<std::vector<Certificate>> CertificatesIn(const std::string& pem,
                                                        const std::filesystem::path& file) {
  std::vector<Certificate> certificates;
  const auto reader = ReaderOf(pem);
  while (X509* next = PEM_read_bio_X509(reader.get(), nullptr, NoPassword, nullptr))
    certificates.emplace_back(next, X509_free);
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) return Refused(file);
  if (certificates.empty())
    return Unusable(file, "holds no PEM certificate; `openssl x509 -inform der` converts one");
  return certificates;
}

absl::Status UseIdentity(const TlsIdentity& identity, const TlsFiles& files, bool is_renewal) {
  SSL_CTX* const context = identity.context.get();
  ABSL_ASSIGN_OR_RETURN(const std::vector<Certificate> chain,
                        CertificatesIn(identity.certificate, files.certificate));
  if (X509_cmp_current_time(X509_get0_notAfter(chain[0].get())) < 0)
    return Unusable(files.certificate, "has expired");
  if (is_renewal && X509_cmp_current_time(X509_get0_notBefore(chain[0].get())) > 0)
    return Unusable(files.certificate, "is not valid yet");
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(ReaderOf(identity.key).get(), nullptr, NoPassword, nullptr),
      EVP_PKEY_free);
  if (key == nullptr)
    return Unusable(files.key, "holds no PEM key, or an encrypted one; `openssl pkey` converts it");
  if (X509_check_private_key(chain[0].get(), key.get()) != 1)
    return Unusable(files.key, "is not the key of " + Quote(files.certificate.native()));
  bool is_used = SSL_CTX_use_certificate(context, chain[0].get()) == 1 &&
                 SSL_CTX_use_PrivateKey(context, key.get()) == 1;
  for (size_t i = 1; is_used && i < chain.size(); ++i)
    is_used = SSL_CTX_add1_chain_cert(context, chain[i].get()) == 1;
  return is_used ? absl::OkStatus() : Refused(files.certificate);
}

absl::Status VerifyClients(const TlsIdentity& identity, const std::filesystem::path& file) {
  SSL_CTX* const context = identity.context.get();
  ABSL_ASSIGN_OR_RETURN(const std::vector<Certificate> authorities,
                        CertificatesIn(identity.client_ca, file));
  for (const Certificate& authority : authorities) {
    if (X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get()) != 1)
      return Refused(file);
  }
  // As in gRPC, an intermediate authority can be trusted without its root.
  X509_STORE_set_flags(SSL_CTX_get_cert_store(context), X509_V_FLAG_PARTIAL_CHAIN);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  // Without a session id context, a client that resumes its session is refused.
  constexpr std::array<unsigned char, 1> kSessionContext = {1};
  SSL_CTX_set_session_id_context(context, kSessionContext.data(), kSessionContext.size());
  return absl::OkStatus();
}

void AddName(const ASN1_STRING* name, std::vector<std::string>& names) {
  unsigned char* text = nullptr;
  if (const int size = ASN1_STRING_to_UTF8(&text, name); size >= 0)
    names.emplace_back(reinterpret_cast<const char*>(text), size);
  OPENSSL_free(text);
}

}  // namespace

absl::StatusOr<TlsIdentity> ReadTlsIdentity(const TlsFiles& files, bool is_renewal) {
  const absl::Cleanup forget_errors = ERR_clear_error;
  TlsIdentity identity{.context = {SSL_CTX_new(TLS_server_method()), SSL_CTX_free}};
  if (identity.context == nullptr) return Refused(files.certificate);
  SSL_CTX_set_min_proto_version(identity.context.get(), TLS1_2_VERSION);
  ABSL_ASSIGN_OR_RETURN(identity.certificate, ReadFile(files.certificate));
  ABSL_ASSIGN_OR_RETURN(identity.key, ReadFile(files.key));
  ABSL_RETURN_IF_ERROR(UseIdentity(identity, files, is_renewal));
  if (files.client_ca.empty()) return identity;
  ABSL_ASSIGN_OR_RETURN(identity.client_ca, ReadFile(files.client_ca));
  ABSL_RETURN_IF_ERROR(VerifyClients(identity, files.client_ca));
  return identity;
}

std::vector<std::string> NamesIn(const X509& certificate) {
  std::vector<std::string> names;
  const X509_NAME* subject = X509_get_subject_name(&certificate);
  if (const int index = X509_NAME_get_index_by_NID(subject, NID_commonName, -1); index >= 0)
    AddName(X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, index)), names);
  auto* others = static_cast<GENERAL_NAMES*>(
      X509_get_ext_d2i(&certificate, NID_subject_alt_name, nullptr, nullptr));
  for (const int wanted : {GEN_DNS, GEN_URI}) {
    for (int i = 0; i < sk_GENERAL_NAME_num(others); ++i) {
      int type = 0;
      const void* name = GENERAL_NAME_get0_value(sk_GENERAL_NAME_value(others, i), &type);
      if (type == wanted) AddName(static_cast<const ASN1_STRING*>(name), names);
    }
  }
  GENERAL_NAMES_free(others);
  return names;
}

}  // namespace torchd
