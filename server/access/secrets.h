// The access file and the TLS files of a running daemon.
#pragma once

#include <filesystem>
#include <memory>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "server/access/access.h"
#include "server/access/address.h"
#include "server/access/tls.h"

namespace torchd {

struct SecurityOptions {
  TlsFiles tls;
  std::filesystem::path access_file;  // empty for none
  bool insecure_admin = false;
};

class Secrets {
 public:
  static absl::StatusOr<Secrets> Read(const SecurityOptions& options);

  const Reloaded<TlsIdentity>* tls() const { return tls_.get(); }

  // Also logs any surprising consequence for the port. REQUIRES: this object outlives the result.
  Access::Options RulesFor(const char* flag, const Address& address) const;

  // Rereads the files, at most twice a second. Returns true if the TLS identity changed.
  bool Refresh();

 private:
  SecurityOptions options_;
  std::unique_ptr<Reloaded<TlsIdentity>> tls_;
  std::unique_ptr<Reloaded<Grants>> grants_;
  absl::Time due_;
};

}  // namespace torchd
