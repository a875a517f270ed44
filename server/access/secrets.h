// The access file and the TLS files of a running daemon.
#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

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

  // Null without TLS.
  const Reloaded<TlsIdentity>* tls() const { return tls_.get(); }

  // Logs what an operator may not expect of the port. REQUIRES: this outlives the result.
  Access::Options RulesFor(const char* flag, const Address& address) const;

  // Takes in changes, at most twice a second. True if the TLS identity is another.
  bool Refresh();

 private:
  SecurityOptions options_;
  std::unique_ptr<Reloaded<TlsIdentity>> tls_;
  std::unique_ptr<Reloaded<Grants>> grants_;
  absl::Time due_;
};

}  // namespace torchd
