#include "server/access/secrets.h"

#include <utility>

#include "absl/log/absl_log.h"
#include "absl/time/clock.h"

namespace torchd {

absl::StatusOr<Secrets> Secrets::Read(const SecurityOptions& options) {
  Secrets secrets;
  secrets.options_ = options;
  if (!options.tls.certificate.empty()) {
    const auto read = [files = options.tls, has_read = std::make_shared<bool>()] {
      return ReadTlsIdentity(files, std::exchange(*has_read, true));
    };
    ABSL_ASSIGN_OR_RETURN(secrets.tls_, Reloaded<TlsIdentity>::Create("the TLS files", read));
  }
  if (!options.access_file.empty()) {
    const auto read = [file = options.access_file, is_mutual = !options.tls.client_ca.empty()] {
      return ReadGrants(file, is_mutual);
    };
    ABSL_ASSIGN_OR_RETURN(secrets.grants_, Reloaded<Grants>::Create("the access file", read));
  }
  return secrets;
}

Access::Options Secrets::RulesFor(const char* flag, const Address& address) const {
  const bool is_loopback = address.IsLoopback();
  if (!is_loopback && grants_ == nullptr && !options_.insecure_admin) {
    ABSL_LOG(INFO) << flag << ": admin calls are off beyond loopback; --access-file or "
                   << "--insecure-admin turns them on";
  }
  if (!is_loopback && grants_ != nullptr && tls_ == nullptr)
    ABSL_LOG(WARNING) << flag << ": without --tls-cert, tokens cross the network unencrypted";
  return {grants_.get(), !options_.tls.client_ca.empty(), is_loopback, options_.insecure_admin};
}

bool Secrets::Refresh() {
  if (absl::Now() < due_) return false;
  due_ = absl::Now() + absl::Milliseconds(500);
  if (grants_ != nullptr) grants_->Refresh();
  return tls_ != nullptr && tls_->Refresh();
}

}  // namespace torchd
