#include "server/bucket/envelope.h"

#include <algorithm>
#include <utility>

#include "core/base/json.h"
#include "core/format/sha256.h"

namespace torchd {

// These names are the stored format: renaming a member needs a migration.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Envelope::Contents, record, files)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Envelope::File, generation, size)

std::set<std::string> Envelope::NeededBy(int64_t version) const {
  std::set<std::string> digests;
  if (const auto found = versions.find(version); found != versions.end()) {
    digests =
        BlobsHolding({found->second.files.begin(), found->second.files.end()}, manifest.moves);
    digests.insert(found->second.record);
  }
  if (const auto applied = manifest.folders.configs.find(version);
      applied != manifest.folders.configs.end())
    digests.insert(applied->second.file.sha256);
  return digests;
}

std::set<std::string> Envelope::Needed() const {
  std::set<std::string> digests = BlobsToKeep({}, manifest);
  for (const int64_t version : manifest.versions) digests.merge(NeededBy(version));
  return digests;
}

std::string ToJson(const Envelope& envelope) {
  using Json = nlohmann::json;
  Json events = Json::array();
  for (const Event& event : envelope.events) events.push_back(Json::parse(ToJson(event)));
  const Json json = {{"manifest", Json::parse(ToJson(envelope.manifest))},
                     {"versions", envelope.versions},
                     {"files", envelope.files},
                     {"commits", envelope.commits},
                     {"events", std::move(events)}};
  return json.dump() + "\n";
}

absl::StatusOr<Envelope> ParseEnvelope(std::string_view text) {
  const absl::StatusOr<nlohmann::json> json = ParseJson(text);
  if (!json.ok()) return DataLoss("it is damaged: ", json.status().message());
  Envelope envelope;
  try {
    ABSL_ASSIGN_OR_RETURN(envelope.manifest, ParseManifest(json->at("manifest").dump()));
    json->at("versions").get_to(envelope.versions);
    json->at("files").get_to(envelope.files);
    json->at("commits").get_to(envelope.commits);
    for (const nlohmann::json& event : json->at("events")) {
      ABSL_ASSIGN_OR_RETURN(envelope.events.emplace_back(), ParseEvent(event.dump()));
    }
    ABSL_RETURN_IF_ERROR(CheckUnderstood(*json, {{"manifest", nullptr},
                                                 {"versions", envelope.versions},
                                                 {"files", envelope.files},
                                                 {"commits", nullptr},
                                                 {"events", nullptr}}));
  } catch (const nlohmann::json::exception& error) {
    return DataLoss("it is damaged: ", CauseOf(error));
  }
  // Sweep removes whatever these lists omit, so they must be complete.
  const auto has_contents = [&](int64_t number) { return envelope.versions.contains(number); };
  const auto has_file = [&](const std::string& digest) {
    return IsSha256(digest) && envelope.files.contains(digest);
  };
  if (std::ranges::all_of(envelope.manifest.versions, has_contents) &&
      std::ranges::all_of(envelope.Needed(), has_file))
    return envelope;
  return DataLoss("it is damaged: it does not list all of its versions' files");
}

}  // namespace torchd
