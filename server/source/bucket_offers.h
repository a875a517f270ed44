// The checkpoints that a trainer has written to a bucket.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "server/bucket/bucket.h"
#include "server/source/progress.h"

namespace torchd {

struct Offer {
  std::vector<Object> all_files() const;
  std::vector<Object> shards() const;  // the files with weights, apart from an adapter

  // What DescriptionOf gives for the offer's folder.
  absl::StatusOr<std::string> Describe() const;

  // ABORTED or NOT_FOUND if the files have changed since they were listed.
  absl::StatusOr<std::vector<ModelFile>> Fetch(Store& store, std::span<const Object> objects) const;

  Followed followed;
  Bucket bucket;
  std::string folder;           // what the files' keys start with
  std::vector<Object> files;    // an index comes before its shards
  std::vector<Object> steps;    // the weights of a sentence model's steps after its encoder
  std::vector<Object> adapter;  // if an adapter comes by itself, `files` is empty
  std::map<std::string, Object> beside;  // the folder's JSON files and assets, by name
  std::vector<Object> assets;            // those of `beside` that may be
};

// Not thread-safe.
class Offers {
 public:
  explicit Offers(std::shared_ptr<S3> s3) : s3_(std::move(s3)) {}

  // The newest few complete checkpoints of `source`, the newest first. `last` is the one that was
  // taken before.
  absl::StatusOr<std::vector<Offer>> List(const SourceConfig& source, const Followed& last);

  // How many objects the last List went through.
  size_t listed() const { return listed_; }

  // Whether the last List skipped shards that may be half overwritten.
  bool is_any_unsettled() const { return is_any_unsettled_; }

  // The new checkpoints that List skipped for their names, for the field Model::passed_over.
  const std::vector<std::string>& passed_over() const { return passed_over_; }

 private:
  using Objects = std::map<std::string, Object>;  // by key

  // The key of the checkpoint that a file or a folder stands for; empty if there is none.
  absl::StatusOr<std::string> KeyOf(const Bucket& bucket, const Objects& objects,
                                    const std::string& match);

  // Adds the shards of the offer's index. False if some are missing.
  absl::StatusOr<bool> AddShards(const Objects& objects, Offer& offer);
  // Likewise for the weights of a sentence model's steps.
  absl::StatusOr<bool> AddStepWeights(const Objects& objects, Offer& offer);

  const std::shared_ptr<S3> s3_;
  size_t listed_ = 0;
  bool is_any_unsettled_ = false;
  std::vector<std::string> passed_over_;
  // The files that an index or a config.json names, or the text of a modules.json, by key and ETag.
  std::map<std::string, std::vector<std::string>> known_;
};

}  // namespace torchd
