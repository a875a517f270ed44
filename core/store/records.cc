#include "core/store/records.h"

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

#include "core/format/text.h"

namespace torchd {

// These names are the stored format: renaming a member needs a migration.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StoredFile, name, sha256, size)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fit, sources, notes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(VersionRecord, number, created, origin, module_kind, module,
                                   config, checkpoint, fit, metadata, infinite_tensors)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FolderDigests, module, config, checkpoint)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RecentRequest, id, action, version, previous, staged)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest, generation, next_version, versions, activations, warm,
                                   loaded, held, pending, seen, refused, refusal, recent_requests)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(Event, time, action, version, current, request_id)

namespace {

using Json = nlohmann::json;

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace) + "\n";
}

template <typename Record>
absl::StatusOr<Record> Parse(std::string_view text) {
  try {
    const Json json = Json::parse(text);
    if (const int format = json.value("format", kStoreFormat); format > kStoreFormat) {
      return absl::FailedPreconditionError(
          absl::StrCat("it is in store format ", format, ", and this torchd reads up to format ",
                       kStoreFormat, "; use the newer torchd that wrote it"));
    }
    return json.get<Record>();
  } catch (const Json::exception& error) {
    return absl::DataLossError(absl::StrCat("it is damaged: ", Printable(error.what())));
  }
}

}  // namespace

std::string ToJson(const VersionRecord& record) { return Dump(record, 2); }

std::string ToJson(const Manifest& manifest) {
  Json json = manifest;
  json["format"] = kStoreFormat;
  return Dump(json, 2);
}

std::string ToJson(const Event& event) { return Dump(event, -1); }

absl::StatusOr<VersionRecord> ParseVersionRecord(std::string_view json) {
  return Parse<VersionRecord>(json);
}

absl::StatusOr<Manifest> ParseManifest(std::string_view json) { return Parse<Manifest>(json); }

}  // namespace torchd
