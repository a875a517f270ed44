#include "core/loading/own_weights.h"

#include <algorithm>
#include <list>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"

#include "core/base/status.h"
#include "core/checkpoint/zip_archive.h"
#include "core/format/checksum.h"
#include "core/format/derived_source.h"

namespace torchd {
namespace {

// The tensors that are not found are copied, up to this many bytes.
constexpr uint64_t kMaxCopiedBytes = uint64_t{1} << 20U;
// Members that start alike are compared in full, but only this many for one tensor.
constexpr int kMaxComparisons = 8;

using MemberKey = std::pair<uint64_t, uint64_t>;

MemberKey SizeAndStartOf(const ByteSource& bytes) {
  std::string start(std::min<uint64_t>(bytes.size(), 4096), ' ');
  bytes.ReadAt(0, start).IgnoreError();  // then nothing will have the same bytes
  return {bytes.size(), ChecksumOf(start)};
}

absl::StatusOr<std::vector<SharedBytes>> MembersOf(const SharedBytes& file) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<ZipArchive> archive, ZipArchive::Open(file));
  return archive->UncompressedMembers();
}

}  // namespace

std::optional<OwnWeights> OwnWeights::Locate(const Contents& loaded, const SharedBytes& file) {
  const absl::StatusOr<std::vector<SharedBytes>> members = MembersOf(file);
  if (!members.ok()) return std::nullopt;
  absl::flat_hash_map<MemberKey, std::list<size_t>> unclaimed;
  for (size_t i = 0; i < members->size(); ++i)
    unclaimed[SizeAndStartOf(*(*members)[i])].push_back(i);
  // Tensors that are equal but not tied each get their own member.
  const auto claim = [&](const ByteSource& bytes) -> std::optional<size_t> {
    std::list<size_t>& candidates = unclaimed[SizeAndStartOf(bytes)];
    auto candidate = candidates.begin();
    for (int tries = 0; tries < kMaxComparisons && candidate != candidates.end();
         ++tries, ++candidate) {
      if (const size_t index = *candidate;
          HaveSameBytes(bytes, *(*members)[index]).value_or(false)) {
        candidates.erase(candidate);
        return index;
      }
    }
    return std::nullopt;
  };

  OwnWeights own;
  own.contents_ = loaded;
  absl::flat_hash_map<const ByteSource*, std::pair<std::optional<size_t>, SharedBytes>> seen;
  uint64_t copied = 0;
  for (StoredTensor& tensor : own.contents_.tensors) {
    const auto [entry, is_new] = seen.try_emplace(tensor.data.get());
    auto& [member, copy] = entry->second;
    if (is_new) member = claim(*tensor.data);
    if (is_new && !member) {
      copied += tensor.data->size();
      if (copied > kMaxCopiedBytes) return std::nullopt;
      absl::StatusOr<std::string> bytes = ReadAll(*tensor.data);
      if (!bytes.ok()) return std::nullopt;
      copy = StringSource(*std::move(bytes));
    }
    tensor.data = copy;
    own.members_.push_back(member);
  }
  return own;
}

absl::StatusOr<Contents> OwnWeights::In(const SharedBytes& file) const {
  ABSL_ASSIGN_OR_RETURN(const std::vector<SharedBytes> members, MembersOf(file));
  Contents contents = contents_;
  for (size_t i = 0; const std::optional<size_t>& member : members_) {
    if (member && *member >= members.size()) return DataLoss("the module's file is damaged");
    if (member) contents.tensors[i].data = members[*member];
    ++i;
  }
  return contents;
}

}  // namespace torchd
