// Who is calling, and what they may do. The rules are the same for every front end.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"

#include "core/base/status.h"
#include "server/access/grants.h"
#include "server/access/reloaded.h"

namespace torchd {

// The credentials and headers of a call. A missing one is empty.
struct Credentials {
  std::string_view authorization;
  std::optional<std::vector<std::string>> certificate;  // from a verified certificate
  std::string peer;                                     // the client's address
  std::string_view origin;
  std::string_view host;
};

// An "admin call" is any call that needs more than the predict role.
class Caller {
 public:
  // With an empty `model`, the role must be for all models.
  bool May(Roles roles, std::string_view model) const { return Decide(roles, model).ok(); }

  // Like May, but returns the reason for a refusal. Logs refused admin calls.
  absl::Status Check(Roles roles, std::string_view model) const {
    return Logged(roles, Decide(roles, model));
  }

  // For a call that lists models, or has yet to name one.
  absl::Status CheckForSomeModel(Roles roles) const {
    return Logged(roles, Decide(roles, std::nullopt));
  }

  // Identifies the caller in events and logs, such as "'trainer' at 10.0.0.7".
  std::string Author() const;

 private:
  friend class Access;

  absl::Status Decide(Roles roles, std::optional<std::string_view> model) const;
  absl::Status Logged(Roles roles, absl::Status decision) const;

  std::shared_ptr<const Grants> all_;  // null without an access file
  absl::InlinedVector<const Grant*, 2> grants_;
  std::string name_;  // empty for an anonymous caller
  std::string peer_;
  absl::Status refusal_;        // if not OK, refuses every call
  absl::Status admin_refusal_;  // if not OK, refuses admin calls
};

// The rules of one port. Thread-safe.
class Access {
 public:
  struct Options {
    const Reloaded<Grants>* grants = nullptr;  // null without an access file
    bool needs_certificate = false;
    bool is_loopback = true;
    bool insecure_admin = false;
  };

  explicit Access(const Options& options) : options_(options) {}

  bool needs_certificate() const { return options_.needs_certificate; }

  // If false, inference calls can skip Identify.
  bool guards_inference() const { return options_.grants != nullptr || options_.needs_certificate; }

  Caller Identify(Credentials credentials) const;

 private:
  absl::Status CheckNoWebPage(const Credentials& credentials, bool is_anonymous) const;

  const Options options_;
};

}  // namespace torchd
