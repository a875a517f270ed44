// Reads, checks and packs a checkpoint's tensors before the checkpoint has been stored.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"

#include "core/format/shards.h"
#include "core/loading/version_files.h"
#include "core/module/weights/weight_reader.h"
#include "core/version/version.h"

namespace torchd {

// What a new version is expected to have in common with the current one. Holds no weights.
struct ExpectedForm {
  ExpectedForm(const Version& current, const FitOptions& asked);

  int64_t current_number;
  size_t weight_bytes;
  FitOptions options;
  KindHierarchy kinds;
  std::shared_ptr<const Module> module;
  std::shared_ptr<Memo> memo;
  std::shared_ptr<const Blueprint> blueprint;  // null if the new version needs its plain weights
};

// This only saves the loader work, and decides nothing. The loader fits the stored checkpoint as
// ever, and finds these results in the memo by where their bytes are stored. If it fits the
// checkpoint in another way, it does not find them. Not thread-safe. Methods may throw.
class EarlyWeights {
 public:
  // REQUIRES: `files` outlives this.
  EarlyWeights(const VersionFiles& files, ExpectedForm form)
      : files_(files), form_(std::move(form)) {}

  // Takes the file's tensors in their order, except those that look like the current version's.
  // What it has done is kept if it fails. RESOURCE_EXHAUSTED means that memory is short.
  absl::Status Read(const NamedBytes& file, absl::FunctionRef<bool()> should_stop);

  // Lets the loader of `draft` find the results for as long as this object lives. Returns false if
  // `groups`, the draft's, already have them. REQUIRES: the draft's checkpoint has the files that
  // were read, under the same names.
  bool HandOver(const Draft& draft, SharingGroups& groups) const;

 private:
  struct Step;
  struct File {
    std::string name;
    WeightReader reader;
  };

  std::vector<Step> StepsFor(const Contents& fitted, const WeightReader& reader) const;
  Contents CurrentWeights() const;
  absl::Status Take(const Step& step, WeightReader& reader, BufferPool& recycled);

  const VersionFiles& files_;
  const ExpectedForm form_;
  std::deque<File> read_;
  std::vector<std::shared_ptr<const void>> results_;
  std::vector<SharingGroups::Member> buffers_;
};

}  // namespace torchd
