#include "server/access/grants.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "yaml-cpp/yaml.h"

#include "core/base/text.h"
#include "core/base/token.h"
#include "core/format/byte_source.h"
#include "core/format/sha256.h"
#include "server/config/yaml_documents.h"

namespace torchd {
namespace {

absl::Status AtLine(const YAML::Node& node, std::string_view problem) {
  return InvalidArgument("line ", node.Mark().line + 1, ": ", problem);
}

bool IsWord(const YAML::Node& node) { return node.IsScalar() && !node.Scalar().empty(); }

// A scalar counts as a list of one. Empty unless the node is a word or a list of words.
std::vector<std::string> WordsIn(const YAML::Node& node) {
  if (IsWord(node)) return {node.Scalar()};
  std::vector<std::string> words;
  for (size_t i = 0; node.IsSequence() && i < node.size(); ++i) {
    if (!IsWord(node[i])) return {};
    words.push_back(node[i].Scalar());
  }
  return words;
}

Roles RolesIn(const YAML::Node& node) {
  Roles roles = 0;
  for (const std::string& word : WordsIn(node)) {
    const auto* known = std::ranges::find_if(
        role::kNames, [&](const auto& named) { return absl::EqualsIgnoreCase(named.first, word); });
    if (known == role::kNames.end()) return 0;
    roles |= known->second;
  }
  return roles;
}

absl::Status ReadCredential(const YAML::Node& key, const YAML::Node& value,
                            const std::filesystem::path& folder, Grant& grant) {
  const std::string& kind = key.Scalar();
  if (!IsWord(value)) return AtLine(key, kind + " must be one word");
  if (kind == "anyone")
    return value.as<bool>(false) ? absl::OkStatus() : AtLine(key, "anyone must be true");
  if (kind == "certificate") {
    grant.certificate = value.Scalar();
  } else if (kind == "token_sha256") {
    grant.token_sha256 = absl::AsciiStrToLower(value.Scalar());
    if (!IsSha256(grant.token_sha256) || grant.token_sha256 == Sha256Of(""))
      return AtLine(key, "token_sha256 must be the 64 hex digits of a token's SHA-256");
  } else {
    const absl::StatusOr<std::string> text =
        kind == "token" ? value.Scalar() : ReadFile(folder / value.Scalar());
    if (!text.ok()) return AtLine(key, "its token_file is missing, or cannot be read");
    const absl::StatusOr<std::string> token = TokenIn(*text);
    if (!token.ok()) return AtLine(key, token.status().message());
    if (token->size() < kMinTokenSize) {
      return AtLine(key, absl::StrCat("a token has at least ", kMinTokenSize,
                                      " characters; `openssl rand -hex 32` makes one"));
    }
    grant.token_sha256 = Sha256Of(*token);
  }
  return absl::OkStatus();
}

absl::StatusOr<Grant> ReadGrant(const YAML::Node& name, const YAML::Node& entry,
                                const std::filesystem::path& folder) {
  constexpr std::string_view kCredentials =
      "token, token_file, token_sha256, certificate and anyone";
  if (!IsWord(name) || !entry.IsMap())
    return AtLine(name, "expected a name, with its token and roles indented under it");
  Grant grant{.name = name.Scalar()};
  std::set<std::string> keys;
  int credentials = 0;
  for (const auto& item : entry) {
    const std::string& key = item.first.Scalar();
    if (!keys.insert(key).second) return AtLine(item.first, "this key is repeated");
    if (key == "roles") {
      grant.roles = RolesIn(item.second);
      if (grant.roles == 0)
        return AtLine(item.first, "the roles are predict, read, push and admin");
    } else if (key == "models") {
      grant.models = WordsIn(item.second);
      if (grant.models.empty()) return AtLine(item.first, "list models, or leave this out for all");
    } else if (key == "token" || key == "token_file" || key == "token_sha256" ||
               key == "certificate" || key == "anyone") {
      ++credentials;
      ABSL_RETURN_IF_ERROR(ReadCredential(item.first, item.second, folder, grant));
    } else {
      return AtLine(item.first, absl::StrCat("the keys are roles, models, ", kCredentials));
    }
  }
  if (credentials != 1) return AtLine(name, absl::StrCat("give exactly one of ", kCredentials));
  if (grant.roles == 0) return AtLine(name, "it has no roles");
  return grant;
}

absl::StatusOr<Grants> ReadAllGrants(const std::vector<YAML::Node>& documents,
                                     const std::filesystem::path& folder,
                                     bool has_client_certificates) {
  Grants grants;
  for (const YAML::Node& root : documents) {
    if (!root.IsMap())
      return AtLine(root, "expected names, each with its token and roles indented under it");
    for (const auto& item : root) {
      ABSL_ASSIGN_OR_RETURN(Grant grant, ReadGrant(item.first, item.second, folder));
      if (!grant.certificate.empty() && !has_client_certificates)
        return AtLine(item.first, "a certificate counts only with --tls-client-ca");
      if (std::ranges::count(grants, grant.name, &Grant::name) > 0)
        return AtLine(item.first, "this name is repeated");
      grants.push_back(std::move(grant));
    }
  }
  return grants;
}

}  // namespace

absl::StatusOr<Grants> ReadGrants(const std::filesystem::path& file, bool has_client_certificates) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  absl::StatusOr<Grants> grants;
  try {
    grants = ReadAllGrants(LoadDocuments(WithPlainLineEnds(text)), file.parent_path(),
                           has_client_certificates);
  } catch (const YAML::Exception& error) {
    grants = InvalidArgument("line ", error.mark.line + 1, ": not valid YAML");
  }
  ABSL_RETURN_IF_ERROR(Annotate(grants.status(), Quote(file.native())));
  return grants;
}

}  // namespace torchd
