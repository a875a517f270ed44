// The daemon's certificate, its key, and the authorities that vouch for clients.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/base/status.h"

struct ssl_ctx_st;
struct x509_st;

namespace torchd {

struct TlsFiles {
  std::filesystem::path certificate;  // with its chain; empty for no TLS
  std::filesystem::path key;
  std::filesystem::path client_ca;  // empty unless TLS is mutual
};

// The contents of TlsFiles, as PEM.
struct TlsIdentity {
  std::string certificate;
  std::string key;
  std::string client_ca;

  // A server context made from the above. It verifies a client's certificate, but also admits a
  // client without one, which may be a health probe.
  std::shared_ptr<ssl_ctx_st> context;

  bool operator==(const TlsIdentity& other) const {
    return certificate == other.certificate && key == other.key && client_ca == other.client_ca;
  }
};

// Refuses a key that does not match its certificate, and an expired certificate. For a renewal,
// also refuses a certificate that is not valid yet, because the previous one still works.
absl::StatusOr<TlsIdentity> ReadTlsIdentity(const TlsFiles& files, bool is_renewal);

// The certificate's common name, and its alternative names that are DNS names or URIs.
std::vector<std::string> NamesIn(const x509_st& certificate);

}  // namespace torchd
