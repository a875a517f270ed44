#include "server/source/bucket_offers.h"

#include <fnmatch.h>

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "re2/re2.h"

#include "core/base/text.h"
#include "core/format/assets.h"
#include "core/format/sha256.h"
#include "core/format/shards.h"
#include "core/models/folder_description.h"

namespace torchd {
namespace {

constexpr size_t kMaxOffers = 4;
constexpr size_t kMaxKnownIndexes = 64;
constexpr uint64_t kLargestIndex = 100'000'000;
constexpr absl::Duration kLongestSettling = absl::Minutes(10);
constexpr std::string_view kWildcards = "*?[\\";

std::string FolderOf(const std::string& key) { return key.substr(0, key.rfind('/') + 1); }

// The checkpoint that a file or a folder stands for; empty if there is none.
std::string CheckpointAt(const std::string& path, const std::map<std::string, Object>& objects) {
  if (const auto file = objects.find(path); file != objects.end() && file->second.size > 0)
    return path;
  const std::string folder = path.empty() ? "" : path + "/";
  std::vector<std::string> names;
  for (auto inside = objects.lower_bound(folder);
       inside != objects.end() && inside->first.starts_with(folder); ++inside) {
    if (FolderOf(inside->first) == folder) names.push_back(inside->first.substr(folder.size()));
  }
  for (const char* name : kCheckpointNames) {
    if (std::ranges::count(names, name) == 0) continue;
    // A saver that goes from one file to shards leaves that file behind.
    const auto index = objects.find(absl::StrCat(folder, name, ".index.json"));
    const bool is_superseded =
        index != objects.end() && index->second.modified > objects.at(folder + name).modified;
    return is_superseded ? index->first : folder + name;
  }
  if (objects.contains(folder + kDistributedIndex)) return folder + kDistributedIndex;
  const auto adapter =
      AdapterNames([&](const std::string& name) { return objects.contains(folder + name); });
  if (!adapter.empty())
    return objects.contains(folder + adapter.back()) ? folder + adapter.back() : "";
  names = LikelyCheckpoints(names);
  return names.size() == 1 ? folder + names[0] : "";
}

// The files and folders that the glob matches, the last in natural order first.
std::vector<std::string> MatchesIn(const std::map<std::string, Object>& objects,
                                   const std::string& pattern) {
  std::vector<std::string> matches;
  const auto depth = std::ranges::count(pattern, '/');
  for (const auto& [key, object] : objects) {
    size_t end = key.find('/');
    for (auto level = depth; level > 0 && end != std::string::npos; --level)
      end = key.find('/', end + 1);
    std::string path = key.substr(0, end);
    if (fnmatch(pattern.c_str(), path.c_str(), FNM_PATHNAME | FNM_PERIOD) != 0) continue;
    matches.push_back(std::move(path));
  }
  std::ranges::sort(matches, NaturalLess);
  matches.erase(std::ranges::unique(matches).begin(), matches.end());
  std::ranges::reverse(matches);
  return matches;
}

// The candidates for a source, the newest first. A plain prefix is a trainer's output folder: its
// final weights, and then its steps. Its other checkpoints go to `strays`, but a lone file counts
// as final weights.
std::vector<std::string> CandidatesIn(const std::map<std::string, Object>& objects,
                                      const std::string& pattern,
                                      std::vector<std::string>& strays) {
  if (pattern.find_first_of(kWildcards) != std::string::npos) return MatchesIn(objects, pattern);
  if (!pattern.empty() && CheckpointAt(pattern, objects) == pattern) return {pattern};
  const std::string folder = pattern.empty() ? "" : pattern + "/";
  const auto has = [&](const char* name) { return objects.contains(folder + name); };
  const bool has_final_weights = std::ranges::any_of(kCheckpointNames, has) || has(kAdapterConfig);
  std::vector<std::string> candidates;
  if (has_final_weights) candidates.push_back(pattern);
  for (std::string& match : MatchesIn(objects, folder + "*")) {
    if (objects.contains(match) &&
        (has_final_weights || !IsNamedLikeCheckpoint(match.substr(folder.size()))))
      continue;
    if (IsNamedLikeStep(match)) {
      candidates.push_back(std::move(match));
    } else if (!CheckpointAt(match, objects).empty()) {
      strays.push_back(std::move(match));
    }
  }
  if (!candidates.empty() || strays.size() != 1 || !objects.contains(strays[0])) return candidates;
  strays.clear();
  return {pattern};
}

// Whether the shards may mix two checkpoints, as they do while a trainer overwrites them one by
// one. The index proves nothing, as a parallel upload finishes it first. Nor is it enough that all
// shards are newer than the last set taken, as a set may have been missed. So without a marker,
// wait as long as the shards took to write: a writer pauses less within a checkpoint than between
// two.
bool MayBeHalfReplaced(const Offer& offer, absl::Time marked, const Followed& last) {
  const Followed& now = offer.followed;
  const std::vector<Object> shards = offer.shards();
  if (shards.size() < 2 || now.stamp == last.stamp) return false;
  const auto [oldest, newest] = std::ranges::minmax(shards, {}, &Object::modified);
  if (marked > newest.modified) return false;
  if (now.path == last.path && oldest.modified <= TimeIn(last.time)) return true;
  if (oldest.modified < marked && marked < newest.modified) return true;
  const absl::Duration spread = std::min(newest.modified - oldest.modified, kLongestSettling);
  if (marked == newest.modified || spread == absl::ZeroDuration()) return false;
  return absl::Now() < newest.modified + spread + absl::Seconds(1);  // times are rounded down
}

// Whether an upload is replacing one of the offer's files. An object's time is when its upload
// began, so a shard that looks older than the marker may still have arrived after it.
bool IsBeingReplaced(const Offer& offer) {
  // A source's reader need not have the right to list uploads.
  const auto began =
      offer.bucket.UploadsUnderWay(offer.folder).value_or(std::map<std::string, absl::Time>());
  return std::ranges::any_of(offer.all_files(), [&](const Object& file) {
    return began.contains(file.key) && began.at(file.key) >= file.modified;
  });
}

std::map<std::string, Object> SmallFilesIn(const std::string& folder,
                                           const std::map<std::string, Object>& objects) {
  std::map<std::string, Object> files;
  for (auto inside = objects.lower_bound(folder);
       inside != objects.end() && inside->first.starts_with(folder); ++inside) {
    if (inside->first.ends_with(".json") || !AssetGroupOf(inside->first).empty())
      files.emplace(inside->first.substr(folder.size()), inside->second);
  }
  return files;
}

// A subfolder's config.json counts only if the subfolder is numbered like a sentence model's step.
std::vector<Object> AssetsOf(const Offer& offer) {
  static constexpr LazyRE2 kOwn = {R"([^/]+|\d+_[^/]+/config\.json)"};
  std::vector<Object> assets;
  for (const auto& [name, object] : offer.beside) {
    if (!AssetGroupOf(name).empty() && RE2::FullMatch(name, *kOwn)) assets.push_back(object);
  }
  return assets;
}

// Adds the adapter in the offer's folder, if that belongs to the offer. False if it is incomplete.
bool AddAdapter(const std::map<std::string, Object>& objects, bool is_folder, Offer& offer) {
  const std::string first = offer.files[0].key.substr(offer.folder.size());
  if (!is_folder && !StandsForFolder(first)) return true;
  const auto has = [&](const std::string& name) { return objects.contains(offer.folder + name); };
  for (const std::string& name : AdapterNames(has)) {
    if (!has(name)) return false;
    offer.adapter.push_back(objects.at(offer.folder + name));
  }
  if (!IsAdapterFile(first)) return true;
  offer.files.clear();
  return !offer.adapter.empty();
}

// Lists the objects that `path` may match, with their shards, markers and config files.
absl::StatusOr<std::vector<Object>> ListAround(const Bucket& bucket, const std::string& path,
                                               bool has_marker) {
  const std::string prefix = path.substr(0, path.find_first_of(kWildcards));
  ABSL_ASSIGN_OR_RETURN(std::vector<Object> listing, bucket.List(prefix));
  // A file's marker and config.json, and an index's shards, are beside it.
  const auto has_neighbours = [&](const Object& file) {
    const bool is_usual = StandsForFolder(file.key.substr(FolderOf(file.key).size()));
    return (has_marker || is_usual || file.key.ends_with(".json")) &&
           FolderOf(file.key) == FolderOf(prefix) &&
           fnmatch(path.c_str(), file.key.c_str(), FNM_PATHNAME) == 0;
  };
  if (prefix == FolderOf(prefix) || std::ranges::none_of(listing, has_neighbours)) return listing;
  return bucket.List(FolderOf(prefix));
}

}  // namespace

absl::StatusOr<std::vector<Offer>> Offers::List(const SourceConfig& source, const Followed& last) {
  ABSL_ASSIGN_OR_RETURN(const BucketAddress address, BucketAddress::Parse(source.path));
  const Bucket bucket(s3_, {address.bucket});
  const std::string pattern(absl::StripSuffix(address.path, "/"));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Object> listing,
                        ListAround(bucket, address.path, !source.marker.empty()));
  listed_ = listing.size();
  is_any_unsettled_ = false;
  passed_over_.clear();
  Objects objects;
  for (const Object& object : listing) objects.emplace(object.key, object);

  std::vector<std::string> strays;
  const std::vector<std::string> candidates = CandidatesIn(objects, pattern, strays);
  for (const std::string& stray : strays) {
    const bool is_newer =
        last.path.empty() || objects.at(CheckpointAt(stray, objects)).modified >= TimeIn(last.time);
    if (is_newer && passed_over_.size() < kMaxOffers)
      passed_over_.push_back(NotAStep(Printable(bucket.UrlOf(stray))));
  }
  std::vector<Offer> offers;
  for (const std::string& match : candidates) {
    const std::string path = Printable(bucket.UrlOf(match));
    if (const std::string key = CheckpointAt(match, objects);
        !key.empty() && last.pattern == Printable(source.path) && IsEarlier(path, last.path) &&
        objects.at(key).modified > TimeIn(last.time) && passed_over_.size() < kMaxOffers)
      passed_over_.push_back(NewerButEarlier(path, last));
    if (offers.size() == kMaxOffers) continue;
    ABSL_ASSIGN_OR_RETURN(const std::string key, KeyOf(bucket, objects, match));
    if (key.empty()) continue;
    Offer offer{.bucket = bucket,
                .folder = FolderOf(key),
                .files = {objects.at(key)},
                .beside = SmallFilesIn(FolderOf(key), objects)};
    if (AwaitsItsSteps([&](const char* name) { return offer.beside.contains(name); })) continue;
    const std::string marker =
        absl::StrReplaceAll(source.marker, {{"*", key.substr(offer.folder.size())}});
    if (!marker.empty() && !objects.contains(offer.folder + marker)) continue;
    ABSL_ASSIGN_OR_RETURN(const bool is_whole, AddShards(objects, offer));
    if (!is_whole || !AddAdapter(objects, /*is_folder=*/match != key, offer)) continue;
    ABSL_ASSIGN_OR_RETURN(const bool has_steps, AddStepWeights(objects, offer));
    if (!has_steps) continue;
    std::string etags;
    for (const Object& file : offer.all_files()) absl::StrAppend(&etags, file.key, file.etag);
    offer.assets = AssetsOf(offer);
    for (const Object& file : offer.assets) absl::StrAppend(&etags, file.key, file.etag);
    offer.followed = {
        .pattern = Printable(source.path),
        .path = path,
        .time = TimeAsText(std::ranges::max(offer.all_files(), {}, &Object::modified).modified),
        .stamp = Sha256Of(etags).substr(0, 16)};
    absl::Time marked = absl::InfinitePast();
    if (!marker.empty()) {
      const Object& mark = objects.at(offer.folder + marker);
      offer.followed.marker = Printable(TimeAsText(mark.modified) + mark.etag);
      // A marker that vouched for the last set of files says nothing about this set.
      if (path != last.path || offer.followed.marker != last.marker) marked = mark.modified;
    }
    const bool is_new_set = offer.shards().size() > 1 && offer.followed.stamp != last.stamp &&
                            !IsEarlier(path, last.path);
    if (MayBeHalfReplaced(offer, marked, last) || (is_new_set && IsBeingReplaced(offer))) {
      is_any_unsettled_ = true;
      continue;
    }
    offers.push_back(std::move(offer));
  }
  return offers;
}

absl::StatusOr<std::string> Offers::KeyOf(const Bucket& bucket, const Objects& objects,
                                          const std::string& match) {
  const std::string folder = match.empty() ? "" : match + "/";
  const auto config = objects.find(folder + "config.json");
  if (config == objects.end() || config->second.size > kMaxDescribingFileSize)
    return CheckpointAt(match, objects);
  const std::string id = config->first + config->second.etag;
  if (!known_.contains(id)) {
    const absl::StatusOr<Bucket::Content> content = bucket.Get(config->first);
    if (absl::IsNotFound(content.status())) return "";
    ABSL_RETURN_IF_ERROR(content.status());
    ABSL_ASSIGN_OR_RETURN(std::string name, WeightsNamedIn(content->bytes));
    if (known_.size() == kMaxKnownIndexes) known_.clear();
    known_[id] = {std::move(name)};
  }
  const std::string& named = known_[id][0];
  if (named.empty()) return CheckpointAt(match, objects);
  return objects.contains(folder + named) ? folder + named : "";
}

absl::StatusOr<bool> Offers::AddShards(const Objects& objects, Offer& offer) {
  const Object index = offer.files[0];
  if ((!index.key.ends_with(".json") && !index.key.ends_with(kDistributedIndex)) ||
      index.size > kLargestIndex)
    return true;
  const std::string id = index.key + index.etag;
  if (!known_.contains(id)) {
    const absl::StatusOr<Bucket::Content> content = offer.bucket.Get(index.key);
    if (absl::IsNotFound(content.status())) return false;
    ABSL_RETURN_IF_ERROR(content.status());
    if (known_.size() == kMaxKnownIndexes) known_.clear();
    std::vector<std::string>& names = known_[id];
    // If the file is not an index, loading it will report that.
    const ShardIndex parsed = ReadShardIndex(*StringSource(content->bytes)).value_or(ShardIndex());
    for (const auto& [name, tensors] : parsed.tensors) names.push_back(name);
  }
  for (const std::string& name : known_[id]) {
    const auto shard = objects.find(offer.folder + name);
    if (shard == objects.end()) return false;
    offer.files.push_back(shard->second);
  }
  return true;
}

absl::StatusOr<bool> Offers::AddStepWeights(const Objects& objects, Offer& offer) {
  const auto modules = offer.beside.find("modules.json");
  if (offer.files.empty() || modules == offer.beside.end() ||
      modules->second.size > kMaxDescribingFileSize)
    return true;
  const std::string id = modules->second.key + modules->second.etag;
  if (!known_.contains(id)) {
    absl::StatusOr<Bucket::Content> content = offer.bucket.Get(modules->second.key);
    if (absl::IsNotFound(content.status())) return false;
    ABSL_RETURN_IF_ERROR(content.status());
    if (known_.size() == kMaxKnownIndexes) known_.clear();
    known_[id] = {std::move(content->bytes)};
  }
  const auto has = [&](const std::string& name) { return objects.contains(offer.folder + name); };
  for (const std::string& name : StepWeightNames(known_[id][0], has)) {
    if (!has(name)) return false;
    offer.steps.push_back(objects.at(offer.folder + name));
  }
  return true;
}

std::vector<Object> Offer::shards() const {
  std::vector<Object> all(files.begin() + (files.size() > 1 ? 1 : 0), files.end());
  all.insert(all.end(), steps.begin(), steps.end());
  return all;
}

std::vector<Object> Offer::all_files() const {
  std::vector<Object> all = files;
  all.insert(all.end(), steps.begin(), steps.end());
  all.insert(all.end(), adapter.begin(), adapter.end());
  return all;
}

absl::StatusOr<std::string> Offer::Describe() const {
  const auto open = [&](const std::string& name) -> absl::StatusOr<SharedBytes> {
    const auto file = beside.find(name);
    if (file == beside.end()) return SharedBytes();
    if (file->second.size > kMaxDescribingFileSize)
      return InvalidArgument(Quote(name) + " is too large");
    ABSL_ASSIGN_OR_RETURN(Bucket::Content content, bucket.Get(file->second.key));
    return StringSource(std::move(content.bytes));
  };
  ABSL_ASSIGN_OR_RETURN(const DescribingFiles describing, ReadDescribingFiles(open));
  return DescriptionOf(describing);
}

absl::StatusOr<std::vector<ModelFile>> Offer::Fetch(Store& store,
                                                    std::span<const Object> objects) const {
  std::vector<ModelFile> fetched;
  for (const Object& object : objects) {
    ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<StagedBlob> blob,
                          store.Stage(Printable(object.key.substr(folder.size()))));
    ABSL_RETURN_IF_ERROR(
        bucket.Download(object, [&](std::string_view part) { return blob->Append(part); }));
    ABSL_ASSIGN_OR_RETURN(fetched.emplace_back(), AsModelFile(blob));
    fetched.back().modified = object.modified;
  }
  return fetched;
}

}  // namespace torchd
