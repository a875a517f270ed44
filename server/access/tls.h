// The daemon's certificate, its key, and the authorities that vouch for clients.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

struct ssl_ctx_st;
struct x509_st;

namespace torchd {

struct TlsFiles {
  std::filesystem::path certificate;  // with its chain; empty for no TLS
  std::filesystem::path key;
  std::filesystem::path client_ca;  // empty unless TLS is mutual
};

// What those files hold, as PEM.
struct TlsIdentity {
  std::string certificate;
  std::string key;
  std::string client_ca;

  // The same, ready for a server. It asks for a client's certificate and verifies it, but lets a
  // client without one in, as that may be a health probe.
  std::shared_ptr<ssl_ctx_st> context;

  bool operator==(const TlsIdentity& other) const {
    return certificate == other.certificate && key == other.key && client_ca == other.client_ca;
  }
};

// Refuses files that do not belong together, and a certificate that has expired. A renewal's must
// also be valid already, as the one before it still works.
absl::StatusOr<TlsIdentity> ReadTlsIdentity(const TlsFiles& files, bool is_renewal);

// Its common name, and its alternative names that are DNS names or URIs.
std::vector<std::string> NamesIn(const x509_st& certificate);

}  // namespace torchd
