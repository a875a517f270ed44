// The only mutable object of a model in a bucket. Each member's name is its JSON key.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "core/store/records.h"

namespace torchd {

struct Envelope {
  struct Contents {
    std::string record;              // digests
    std::vector<std::string> files;  // the blobs that the record names; see Manifest::moves
  };

  // A file's key includes the generation that added it. Once the manifest reaches that generation,
  // an unreferenced key can never be referenced again, so any member may safely remove it.
  struct File {
    int64_t generation = 0;
    uint64_t size = 0;
  };

  // The digests of all files that the manifest refers to, or that one version needs.
  std::set<std::string> Needed() const;
  std::set<std::string> NeededBy(int64_t version) const;

  Manifest manifest;
  std::map<int64_t, Contents> versions;
  std::map<std::string, File> files;  // by digest
  std::vector<std::string> commits;   // a random token for each recent commit, newest last
  std::vector<Event> events;          // the most recent ones
};

std::string ToJson(const Envelope& envelope);
absl::StatusOr<Envelope> ParseEnvelope(std::string_view text);

}  // namespace torchd
