#include "server/access/access.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/format/sha256.h"
#include "server/access/address.h"

namespace torchd {
namespace {

bool IsAdminCall(Roles roles) { return (roles & role::kPredict) == 0; }

std::string Needs(Roles roles, std::optional<std::string_view> model) {
  std::string names;
  for (const auto& [name, one] : role::kNames) {
    if ((roles & one) != 0) absl::StrAppend(&names, names.empty() ? "" : " or ", name);
  }
  const std::string needs = roles == role::kAny ? "a role" : "the role " + names;
  if (!model) return "this call needs " + needs;
  return absl::StrCat("this call needs ", needs, " for ",
                      model->empty() ? "all models" : "the model " + Quote(*model));
}

bool IsForAnyone(const Grant& grant) {
  return grant.token_sha256.empty() && grant.certificate.empty();
}

// Compares digests in constant time, so timing reveals nothing, not even a token's length.
bool HasToken(const Grant& grant, const std::string& sha256) {
  return grant.token_sha256.size() == sha256.size() &&
         CRYPTO_memcmp(grant.token_sha256.data(), sha256.data(), sha256.size()) == 0;
}

bool IsLoopbackHost(std::string_view header) {
  const std::string host = absl::AsciiStrToLower(header);
  const bool has_port = absl::StrContains(host, ':') && !host.ends_with(']');
  const absl::StatusOr<Address> address = Address::Parse(has_port ? host : host + ":80");
  return address.ok() && address->IsLoopback();
}

}  // namespace

std::string Caller::Author() const {
  std::string names = name_.empty() ? "someone" : Quote(name_);
  for (const Grant* grant : grants_) {
    if (grant->name != name_ && !IsForAnyone(*grant))
      absl::StrAppend(&names, " and ", Quote(grant->name));
  }
  return absl::StrCat(names, " at ", peer_);
}

absl::Status Caller::Decide(Roles roles, std::optional<std::string_view> model) const {
  if (!refusal_.ok()) return refusal_;
  if (IsAdminCall(roles) && !admin_refusal_.ok()) return admin_refusal_;
  const auto allows = [&](const Grant* grant) {
    return (grant->roles & (roles | role::kAdmin)) != 0 &&
           (!model || grant->models.empty() || std::ranges::count(grant->models, *model) > 0);
  };
  if (all_ == nullptr || std::ranges::any_of(grants_, allows)) return absl::OkStatus();
  if (name_.empty())
    return absl::UnauthenticatedError(Needs(roles, model) + "; send a bearer token that has it");
  return absl::PermissionDeniedError(
      absl::StrCat(Needs(roles, model), ", which ", Quote(name_), " lacks"));
}

absl::Status Caller::Logged(Roles roles, absl::Status decision) const {
  if (!decision.ok() && IsAdminCall(roles))
    ABSL_LOG_EVERY_N_SEC(WARNING, 0.1) << "refused " << Author() << ": " << decision.message();
  return decision;
}

Caller Access::Identify(Credentials credentials) const {
  Caller caller;
  caller.peer_ = std::move(credentials.peer);
  if (options_.needs_certificate && !credentials.certificate) {
    caller.refusal_ = absl::UnauthenticatedError("this call needs a client certificate");
    return caller;
  }
  std::vector<std::string> names =
      std::move(credentials.certificate).value_or(std::vector<std::string>());
  std::erase(names, "");
  if (options_.needs_certificate) caller.name_ = names.empty() ? "a certificate" : names[0];
  if (options_.grants == nullptr) {
    caller.admin_refusal_ =
        options_.is_loopback || options_.insecure_admin
            ? CheckNoWebPage(credentials, caller.name_.empty())
            : absl::PermissionDeniedError(
                  "admin calls and downloads are off, because torchd listens beyond loopback; "
                  "start it with --access-file or, on a network that you trust, --insecure-admin");
    return caller;
  }

  constexpr std::string_view kScheme = "Bearer ";
  std::string_view token;
  if (absl::StartsWithIgnoreCase(credentials.authorization, kScheme))
    token = absl::StripAsciiWhitespace(credentials.authorization.substr(kScheme.size()));
  const std::string sha256 = token.size() >= kMinTokenSize ? Sha256Of(token) : "";
  caller.all_ = options_.grants->Get();
  bool knows_token = false;
  for (const Grant& grant : *caller.all_) {
    const bool by_token = !sha256.empty() && HasToken(grant, sha256);
    const bool by_certificate =
        !grant.certificate.empty() && std::ranges::count(names, grant.certificate) > 0;
    if ((by_token || by_certificate) && !knows_token) caller.name_ = grant.name;
    knows_token |= by_token;
    if (by_token || by_certificate || IsForAnyone(grant)) caller.grants_.push_back(&grant);
  }
  if (!credentials.authorization.empty() && !knows_token) {
    caller.refusal_ = absl::UnauthenticatedError(
        token.empty() ? "authorization must be 'Bearer', a space and a token"
                      : "the token is not in the access file");
  }
  // A browser sends a client certificate automatically, but never a bearer token.
  if (!knows_token) caller.admin_refusal_ = CheckNoWebPage(credentials, caller.name_.empty());
  return caller;
}

// Any web page in the user's browser can reach loopback. Its POST has an Origin header, and after
// DNS rebinding its Host header still names the page's own host.
absl::Status Access::CheckNoWebPage(const Credentials& credentials, bool is_anonymous) const {
  if (!credentials.origin.empty())
    return absl::PermissionDeniedError("admin calls are not taken from a web page");
  if (!is_anonymous || !options_.is_loopback || options_.insecure_admin ||
      credentials.host.empty() || IsLoopbackHost(credentials.host))
    return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("admin calls must name a loopback Host, not ", Quote(credentials.host),
                   ", unless they have a token from --access-file, or torchd has "
                   "--insecure-admin"));
}

}  // namespace torchd
