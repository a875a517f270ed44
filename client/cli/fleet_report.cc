#include "client/cli/fleet_report.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

#include "client/cli/table.h"
#include "client/cli/words.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace torchd::cli {
namespace {

std::string ConditionOf(const v1::Replica& replica) {
  if (replica.live()) return replica.ready() ? "ready" : "not ready";
  return "silent for " + absl::FormatDuration(absl::Seconds(replica.silent_for().seconds()));
}

std::string WhatItServes(const v1::Replica& replica, const std::string& name) {
  const auto model = std::ranges::find(replica.models(), name, &v1::Replica::Model::name);
  if (model == replica.models().end()) return "does not have the model yet";
  const std::string serves = model->version() != 0
                                 ? absl::StrCat("serves version ", model->version())
                                 : "serves no version";
  return model->failed_generation() == 0 ? serves + ", and has yet to follow"
                                         : absl::StrCat(serves, "; ", model->problem());
}

}  // namespace

std::string ForPeople(const v1::GetFleetResponse& fleet) {
  std::vector<Row> rows = {{"REPLICA", "CONDITION", "MODEL", "STATE", "VERSION", "DIGEST"}};
  bool has_problem = false;
  for (const v1::Replica& replica : fleet.replicas()) {
    if (replica.models().empty()) rows.push_back({replica.name(), ConditionOf(replica)});
    for (const v1::Replica::Model& model : replica.models()) {
      rows.push_back({replica.name(), ConditionOf(replica), model.name(),
                      Word(v1::ModelState_Name(model.state())) +
                          (model.failed_generation() != 0 ? ", behind" : ""),
                      model.version() != 0 ? absl::StrCat(model.version()) : "-",
                      model.digest().substr(0, 12), model.problem()});
      has_problem |= !model.problem().empty();
    }
  }
  if (has_problem) rows[0].emplace_back("PROBLEM");
  return FormatTable(rows);
}

absl::StatusOr<std::string> CheckArrival(const v1::Change& change,
                                         const v1::GetFleetResponse& fleet) {
  const auto live = std::ranges::count(fleet.replicas(), true, &v1::Replica::live);
  const auto behind = std::ranges::count(fleet.replicas(), true, &v1::Replica::behind);
  std::vector<std::string> silent;
  for (const v1::Replica& replica : fleet.replicas()) {
    if (!replica.live()) silent.emplace_back(replica.name());
  }
  if (behind == 0) {
    return absl::StrCat("it has reached ", Counted(live, "live replica"),
                        silent.empty() ? "" : "; silent: " + QuoteList(silent));
  }
  std::string text =
      absl::StrCat("the change to ", Quote(change.model()), " is stored, but has not reached ",
                   behind, " of ", Counted(live, "live replica"), ":");
  for (const v1::Replica& replica : fleet.replicas()) {
    if (replica.behind())
      absl::StrAppend(&text, "\n  ", replica.name(), " ", WhatItServes(replica, change.model()));
  }
  return FailedPrecondition(text);
}

}  // namespace torchd::cli
