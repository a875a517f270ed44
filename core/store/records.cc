#include "core/store/records.h"

#include <algorithm>
#include <stdexcept>
#include <type_traits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "nlohmann/json.hpp"

#include "core/base/json.h"
#include "core/format/assets.h"
#include "core/format/sha256.h"

namespace torchd {

// These names are the stored format: renaming a member needs a migration.
void to_json(nlohmann::json& json, const StoredFile& file) {
  json = {{"name", file.name}, {"sha256", file.sha256}, {"size", file.size}};
  std::map<std::string_view, size_t> indexes;
  for (const auto& [blob, offset, size, checksum] : file.extents) {
    const auto [index, is_new] = indexes.try_emplace(blob, indexes.size());
    if (is_new) json["blobs"].push_back(blob);
    json["extents"].push_back(
        absl::StrCat(index->second, " ", offset, " ", size, " ", absl::Hex(checksum)));
  }
}

void from_json(const nlohmann::json& json, StoredFile& file) {
  file = {json.at("name"), json.at("sha256"), json.at("size")};
  if (!json.contains("extents")) return;
  uint64_t total = 0;
  for (const nlohmann::json& text : json["extents"]) {
    const std::vector<std::string_view> words =
        absl::StrSplit(text.get_ref<const std::string&>(), ' ');
    size_t index = 0;
    Extent& extent = file.extents.emplace_back();
    if (words.size() != 4 || !absl::SimpleAtoi(words[0], &index) ||
        !absl::SimpleAtoi(words[1], &extent.offset) || !absl::SimpleAtoi(words[2], &extent.size) ||
        !absl::SimpleHexAtoi(words[3], &extent.checksum))
      throw std::invalid_argument("an extent is malformed");
    extent.blob = json.at("blobs").at(index);
    total += extent.size;
  }
  if (total != file.size) throw std::invalid_argument("a file's extents do not add up to its size");
}

void to_json(nlohmann::json& json, const PrecisionChoice& choice) {
  json = choice.name;
  if (choice != PrecisionChoice{choice.name})
    json = {{"name", choice.name},
            {"wide_layers", choice.wide_layers},
            {"accuracy", choice.accuracy},
            {"had_bf16", choice.had_bf16}};
}

void from_json(const nlohmann::json& json, PrecisionChoice& choice) {
  if (json.is_string()) {
    choice = {json.get<std::string>()};
    return;
  }
  json.at("name").get_to(choice.name);
  json.at("wide_layers").get_to(choice.wide_layers);
  json.at("accuracy").get_to(choice.accuracy);
  json.at("had_bf16").get_to(choice.had_bf16);
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fit, key, sources, notes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(VersionRecord, number, created, origin, message, module_kind,
                                   module, config, checkpoint, adapter, base, assets, weights_time,
                                   fit, metadata, kinds, infinite_tensors, allows_non_finite,
                                   precision, exported_from)

void to_json(nlohmann::json& json, const FolderDigests& parts) {
  json = {{"module", parts.module}, {"config", parts.config}, {"checkpoint", parts.checkpoint}};
  if (parts.assets) json["assets"] = *parts.assets;
}

void from_json(const nlohmann::json& json, FolderDigests& parts) {
  parts = {json.at("module"), json.at("config"), json.at("checkpoint")};
  if (json.contains("assets")) json["assets"].get_to(parts.assets.emplace());
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TakenCheckpoint, followed_path, digests, writes, time)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Followed, pattern, path, time, stamp, marker, refused, refusal)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Retention, max_versions, max_age_ms)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SourceConfig, path, marker)

void to_json(nlohmann::json& json, const AutoRollbackConfig& config) {
  json = {{"enabled", config.enabled},
          {"max_failure_rate", config.max_failure_rate},
          {"min_requests", config.min_requests},
          {"period_ns", absl::ToInt64Nanoseconds(config.period)}};
}

void from_json(const nlohmann::json& json, AutoRollbackConfig& config) {
  config = {json.at("enabled"), json.at("max_failure_rate"), json.at("min_requests"),
            absl::Nanoseconds(json.at("period_ns").get<int64_t>())};
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Policy, retention, auto_rollback, source, gates)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Share, version, percent)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RecentRequest, id, action, version, previous, staged, upload,
                                   arguments)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AppliedConfig, source, file, precision)

void to_json(nlohmann::json& json, const NumberedFolders& folders) {
  json = {{"taken", folders.taken},
          {"offered", folders.offered},
          {"followed", folders.promoted},
          {"gaps", folders.gaps},
          {"configs", folders.configs}};
}

void from_json(const nlohmann::json& json, NumberedFolders& folders) {
  json.at("taken").get_to(folders.taken);
  json.at("offered").get_to(folders.offered);
  json.at("followed").get_to(folders.promoted);
  json.at("gaps").get_to(folders.gaps);
  json.at("configs").get_to(folders.configs);
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Move, offset, size, to, at)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Manifest, generation, next_version, versions, activations, warm,
                                   staged, withheld, labels, canary, shadow, activated, unproven,
                                   policy, loaded, deleted, held, pending, seen, taken, followed,
                                   refused, refusal, recent_requests, folders, bases, digests,
                                   moves)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Event, model, generation, time, action, version, current, detail,
                                   message, request_id)

namespace {

using Json = nlohmann::json;

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace) + "\n";
}

// Each record holds the SHA-256 of its other keys, serialised as compact JSON in sorted order.
constexpr const char* kOwnDigest = "sha256";

std::string DumpWithDigest(Json json) {
  std::string digest = Sha256Of(Dump(json, -1));
  json[kOwnDigest] = std::move(digest);
  return Dump(json, 2);
}

// A record without a digest is accepted, so that a person can edit it.
bool IsIntact(const Json& json) {
  const auto is_digest = [&](const std::string& key) {
    Json rest = json;
    rest.erase(key);
    return json[key] == Sha256Of(Dump(rest, -1));
  };
  if (json.contains(kOwnDigest)) return is_digest(kOwnDigest);
  // If the digest's key is damaged, report damage and not an unknown key from a newer torchd.
  for (const auto& item : json.items()) {
    if (item.value().is_string() && json.is_object() && is_digest(item.key())) return false;
  }
  return true;
}

// These two functions add the keys that a format 1 document lacks.
void Migrate(Json& json, const VersionRecord& defaults) {
  if (json.contains("precision")) return;
  const Json all = defaults;
  for (const char* key :
       {"adapter", "base", "assets", "allows_non_finite", "precision", "exported_from"})
    json[key] = all[key];
}

void Migrate(Json& json, Manifest& manifest) {
  manifest.is_format_1 = !json.contains("policy");
  if (!manifest.is_format_1) return;
  json["policy"] = Policy{.retention = json.at("retention")};
  json.erase("retention");
  const Json all = manifest;
  for (const char* key : {"withheld", "taken", "folders", "bases", "digests", "moves"})
    json.emplace(key, all[key]);
  for (const char* key : {"stamp", "marker", "refused", "refusal"})
    json.at("followed").emplace(key, all["followed"][key]);
  for (Json& request : json.at("recent_requests")) request.emplace("arguments", "");
  for (Json& applied : json["folders"].at("configs")) applied.at(1).emplace("precision", "");
}

template <typename Record>
absl::StatusOr<Record> Parse(std::string_view text) {
  try {
    Json json = Json::parse(text);
    if (!IsIntact(json)) return DataLoss("it is damaged: its digest does not match");
    if (const int format = json.value("format", kStoreFormat); format > kStoreFormat) {
      return FailedPrecondition("it is in store format ", format,
                                ", and this torchd reads up to format ", kStoreFormat,
                                "; use the newer torchd that wrote it");
    }
    json.erase("format");
    json.erase(kOwnDigest);
    Record record;
    if constexpr (std::is_same_v<Record, Event>) {
      record.author = json.value("author", "");
      json.get_to(record);
    } else {
      Migrate(json, record);
      json.get_to(record);
      ABSL_RETURN_IF_ERROR(CheckUnderstood(json, record));
    }
    return record;
  } catch (const std::exception& error) {
    return DataLoss("it is damaged: ", CauseOf(error));
  }
}

}  // namespace

std::string StoredFile::id() const {
  if (!sha256.empty() || extents.empty()) return sha256;
  std::string places;
  for (const Extent& extent : extents)
    absl::StrAppend(&places, extent.blob, " ", extent.offset, " ", extent.size, "\n");
  return Sha256Of(places);
}

std::set<std::string> StoredFile::blobs() const {
  std::set<std::string> names;
  if (extents.empty()) names.insert(sha256);
  for (const Extent& extent : extents) names.insert(extent.blob);
  return names;
}

std::vector<const StoredFile*> VersionRecord::files() const {
  std::vector<const StoredFile*> all;
  for (const std::vector<StoredFile>* part : {&checkpoint, &adapter, &assets}) {
    for (const StoredFile& file : *part) all.push_back(&file);
  }
  all.insert(all.end(), {&module, &config});
  return all;
}

std::set<std::string> VersionRecord::blobs() const {
  std::set<std::string> names;
  for (const StoredFile* file : files()) names.merge(file->blobs());
  return names;
}

std::vector<StoredFile> VersionRecord::weight_files() const {
  if (base != 0) return adapter;
  std::vector<StoredFile> all = checkpoint;
  all.insert(all.end(), adapter.begin(), adapter.end());
  return all;
}

std::string VersionRecord::digest() const {
  std::vector<StoredFile> all = weight_files();
  if (std::ranges::count(all, "", &StoredFile::sha256) > 0) return "";
  return all.empty() ? module.sha256 : DigestOf(std::move(all));
}

std::string VersionRecord::weights_id() const {
  const std::string under = checkpoint.empty() ? module.sha256 : DigestOf(checkpoint);
  return adapter.empty() ? under : Sha256Of(under + DigestOf(adapter));
}

std::string VersionRecord::assets_id() const {
  std::string id;
  for (const auto& [group, digest] : DigestsByGroup(assets)) id += digest;
  return id;
}

std::map<std::string, std::string> DigestsByGroup(const std::vector<StoredFile>& assets) {
  std::map<std::string, std::string> groups;
  for (const StoredFile& file : assets)
    absl::StrAppend(&groups[std::string(AssetGroupOf(file.name))], file.id(), "  ", file.name,
                    "\n");
  for (auto& [group, listing] : groups) listing = Sha256Of(listing);
  return groups;
}

FolderDigests PartsOf(const VersionRecord& record) {
  return {record.module.sha256, record.config.sha256, record.weights_id(),
          DigestsByGroup(record.assets)};
}

std::string DigestOf(std::vector<StoredFile> files) {
  if (files.size() == 1) return files[0].id();
  std::ranges::sort(files, {}, &StoredFile::name);
  std::string listing;
  for (const StoredFile& file : files) absl::StrAppend(&listing, file.id(), "  ", file.name, "\n");
  return Sha256Of(listing);
}

std::string TimeAsText(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone());
}

absl::Time TimeIn(const std::string& text) {
  absl::Time time;
  return absl::ParseTime(absl::RFC3339_full, text, &time, nullptr) ? time : absl::InfiniteFuture();
}

std::set<std::string> BlobsHolding(const std::set<std::string>& blobs, const Moves& moves) {
  std::set<std::string> holding;
  for (const std::string& blob : blobs) {
    const auto moved = moves.find(blob);
    if (moved == moves.end()) {
      holding.insert(blob);
      continue;
    }
    for (const Move& move : moved->second) holding.insert(move.to);
  }
  return holding;
}

std::set<std::string> BlobsToKeep(const std::set<std::string>& blobs, const Manifest& manifest) {
  std::set<std::string> kept = BlobsHolding(blobs, manifest.moves);
  kept.insert(manifest.policy.gates.sha256);
  for (const auto& [number, applied] : manifest.folders.configs) kept.insert(applied.file.sha256);
  kept.erase("");
  return kept;
}

VersionRecord WithAppliedConfig(VersionRecord record, const Manifest& manifest) {
  if (const auto applied = manifest.folders.configs.find(record.number);
      applied != manifest.folders.configs.end()) {
    record.config = applied->second.file;
    record.precision = applied->second.precision;
  }
  return record;
}

std::string ToJson(const VersionRecord& record) { return DumpWithDigest(record); }

std::string ToJson(const Manifest& manifest) {
  Json json = manifest;
  json["format"] = kStoreFormat;
  if (manifest.is_format_1) {
    json["retention"] = manifest.policy.retention;
    json.erase("policy");
  }
  return DumpWithDigest(std::move(json));
}

std::string ToJson(const Event& event) {
  Json json = event;
  if (!event.author.empty()) json["author"] = event.author;
  return Dump(json, -1);
}

absl::StatusOr<VersionRecord> ParseVersionRecord(std::string_view json) {
  return Parse<VersionRecord>(json);
}

absl::StatusOr<Event> ParseEvent(std::string_view json) { return Parse<Event>(json); }

absl::StatusOr<Manifest> ParseManifest(std::string_view json) { return Parse<Manifest>(json); }

}  // namespace torchd
