#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"

#include "core/tensor/scope.h"
#include "core/version/version.h"

namespace torchd {

struct RunResult {
  absl::StatusOr<Values> outputs;  // dense, detached, and sharing nothing with the replica
  ScopeUsage usage;
  bool wrote_to_itself = false;
  bool was_abandoned = false;  // and so stopped, through no fault of the model
};

enum class State : uint8_t { kReset, kKeep };

// One run of a replica inside a scope. Several requests are joined along their first dimension.
// `replica` is cloned if it is null. Unless its state is kept, it is afterwards null or as good as
// a fresh clone.
RunResult RunInScope(const Version& version, std::unique_ptr<Replica>& replica,
                     std::string_view method, std::span<const Values* const> requests,
                     State state = State::kReset, std::function<bool()> is_abandoned = nullptr);

// The same for a run that no client asked for, and so has the version's max_check_time.
RunResult RunCheck(const Version& version, std::unique_ptr<Replica>& replica,
                   std::string_view method, std::span<const Values* const> requests);
RunResult RunProbe(const Version& version, std::unique_ptr<Replica>& replica, const Probe& probe);

// While it exists, a long check on its thread is also stopped once `abandoned` says so.
class CheckPatience {
 public:
  // REQUIRES: `abandoned`, which may be null, outlives it; and the thread has no other.
  explicit CheckPatience(const std::function<bool()>& abandoned);
  CheckPatience(const CheckPatience&) = delete;
  CheckPatience& operator=(const CheckPatience&) = delete;
  ~CheckPatience();

  // If so, what the checks have found means nothing.
  bool has_run_out() const { return has_run_out_; }

  bool RunsOut(absl::Duration check_so_far);

 private:
  const std::function<bool()>& abandoned_;
  bool has_run_out_ = false;
};

}  // namespace torchd
