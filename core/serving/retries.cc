#include "core/serving/retries.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/format/sha256.h"
#include "core/rollout/routing.h"

namespace torchd {
namespace {

constexpr size_t kMaxRememberedResults = 64;

std::string DigestOfArguments(const Change& change) {
  return Sha256Of(change.arguments).substr(0, 16);
}

}  // namespace

absl::StatusOr<std::optional<ChangeResult>> FindFirstResult(const Manifest& manifest,
                                                            const std::string& request_id,
                                                            const Change& change) {
  const auto first = std::ranges::find(manifest.recent_requests, request_id, &RecentRequest::id);
  if (first == manifest.recent_requests.end()) return std::nullopt;
  const bool has_other_arguments =
      !first->arguments.empty() && first->arguments != DigestOfArguments(change);
  if (first->action != change.action || first->upload != change.upload || has_other_arguments) {
    return InvalidArgument("the request id ", Quote(request_id),
                           " was already used for: ", first->action,
                           first->action != change.action   ? ""
                           : first->upload != change.upload ? ", with other files"
                                                            : ", with other arguments",
                           "; give each change an id of its own");
  }
  ChangeResult result{.version = first->version,
                      .previous = first->previous,
                      .generation = manifest.generation,
                      .staged = first->staged,
                      .replayed = true};
  const bool made_current = first->version != first->previous && !first->staged && change.is_swap;
  if (made_current && manifest.current() != 0 && manifest.current() != first->version)
    result.notes.push_back(
        absl::StrCat("version ", manifest.current(), " has since become current"));
  if (first->version != 0 && !CheckVersionExists(manifest, first->version).ok())
    result.notes.push_back(absl::StrCat("version ", first->version, " has since been removed"));
  return result;
}

void RememberResult(Manifest& manifest, const std::string& request_id, const Change& change,
                    const ChangeResult& result) {
  manifest.recent_requests.push_back({request_id, std::string(change.action), result.version,
                                      result.previous, result.staged, change.upload,
                                      DigestOfArguments(change)});
  KeepLast(kMaxRememberedResults, manifest.recent_requests);
}

}  // namespace torchd
