// Making errors, and telling them apart. Abseil's Status, StatusOr and their macros come with this.

#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace torchd {

// The message is the arguments, joined as by absl::StrCat.
absl::Status InvalidArgument(const auto&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}
absl::Status FailedPrecondition(const auto&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}
absl::Status NotFound(const auto&... parts) { return absl::NotFoundError(absl::StrCat(parts...)); }
absl::Status ResourceExhausted(const auto&... parts) {
  return absl::ResourceExhaustedError(absl::StrCat(parts...));
}
absl::Status Unavailable(const auto&... parts) {
  return absl::UnavailableError(absl::StrCat(parts...));
}
absl::Status Unimplemented(const auto&... parts) {
  return absl::UnimplementedError(absl::StrCat(parts...));
}
absl::Status DataLoss(const auto&... parts) { return absl::DataLossError(absl::StrCat(parts...)); }
absl::Status Internal(const auto&... parts) { return absl::InternalError(absl::StrCat(parts...)); }

// Lets code recognise a failure without reading its message.
// Annotate and Reword keep a status's tags; clients never see them.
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
