// Lets code tell one failure from another without reading its message.

#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/cord.h"

namespace torchd {

// A payload with no content. Annotate and Reword keep a status's tags; clients never see them.
class StatusTag {
 public:
  explicit constexpr StatusTag(std::string_view name) : name_(name) {}

  // OK stays OK.
  absl::Status AddTo(absl::Status status) const {
    status.SetPayload(name_, absl::Cord());
    return status;
  }
  bool IsOn(const absl::Status& status) const { return status.GetPayload(name_).has_value(); }

 private:
  std::string_view name_;
};

// `status` with another message, and the same code and tags. OK stays OK.
inline absl::Status Reword(const absl::Status& status, std::string_view message) {
  absl::Status reworded(status.code(), message);
  status.ForEachPayload([&](std::string_view name, const absl::Cord& payload) {
    reworded.SetPayload(name, payload);
  });
  return reworded;
}

}  // namespace torchd
