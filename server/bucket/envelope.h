// The one object of a model that changes in a bucket. docs/store.md describes its JSON.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "core/store/records.h"

namespace torchd {

struct Envelope {
  struct Contents {
    std::string record;  // digests
    std::vector<std::string> files;
  };

  // A file's key holds the generation that brought it. Once the manifest has reached that one, a
  // key which it does not name will never be named, and so can be removed whoever is committing.
  struct File {
    int64_t generation = 0;
    uint64_t size = 0;
  };

  // The digests of all that the manifest leads to, or of one version's part of that.
  std::set<std::string> Needed() const;
  std::set<std::string> NeededBy(int64_t version) const;

  Manifest manifest;
  std::map<int64_t, Contents> versions;
  std::map<std::string, File> files;  // by digest
  std::vector<std::string> commits;   // a random token of each of the latest, the newest last
  std::vector<Event> events;          // the latest
};

std::string ToJson(const Envelope& envelope);
absl::StatusOr<Envelope> ParseEnvelope(std::string_view text);

}  // namespace torchd
