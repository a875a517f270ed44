#include "core/tensor/shared_buffers.h"

#include <span>
#include <string_view>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"

#include "core/base/memo.h"
#include "core/format/checksum.h"
#include "core/tensor/cloner.h"

namespace torchd {
namespace {

constexpr size_t kSmallestDeduplicated = size_t{16} << 10U;

thread_local SharingGroups* groups_of_thread = nullptr;

// By checksum and group.

Memo& LiveBuffers() {
  static absl::NoDestructor<Memo> buffers;
  return *buffers;
}

std::string KeyOf(uint64_t checksum, const std::string& group) {
  return absl::StrCat(checksum, " ", group);
}

std::string_view BytesIn(const c10::Storage& storage) {
  return {static_cast<const char*>(storage.data()), storage.nbytes()};
}

}  // namespace

SharingGroups::SharingGroups(std::vector<std::string> names) : names_(std::move(names)) {
  groups_of_thread = this;
}

SharingGroups::~SharingGroups() { groups_of_thread = nullptr; }

void SharingGroups::Add(uint64_t checksum, const SharedBuffer& buffer) {
  for (const std::string& group : names_) LiveBuffers().Note(KeyOf(checksum, group), buffer);
  members_.push_back({checksum, buffer});
}

bool SharingGroups::Admit(std::span<const Member> others) {
  for (const auto& [checksum, buffer] : others) {
    for (const std::string& group : names_) {
      const SharedBuffer known = LiveBuffers().Find<c10::Storage>(KeyOf(checksum, group));
      if (known != nullptr && known != buffer.lock()) return false;
    }
  }
  for (const auto& [checksum, buffer] : others) Add(checksum, buffer.lock());
  return true;
}

SharedBuffer Deduplicated(c10::Storage storage) {
  ShareStorage(storage);  // a storage's first lazy clone must not race with another
  SharedBuffer buffer = std::make_shared<const c10::Storage>(std::move(storage));
  if (!buffer->device().is_cpu() || buffer->nbytes() < kSmallestDeduplicated ||
      groups_of_thread == nullptr)
    return buffer;

  const uint64_t checksum = ChecksumOf(BytesIn(*buffer));
  for (const std::string& group : groups_of_thread->names_) {
    SharedBuffer earlier = LiveBuffers().Find<c10::Storage>(KeyOf(checksum, group));
    if (earlier == nullptr || BytesIn(*earlier) != BytesIn(*buffer)) continue;
    buffer = std::move(earlier);
    break;
  }
  groups_of_thread->Add(checksum, buffer);
  return buffer;
}

}  // namespace torchd
