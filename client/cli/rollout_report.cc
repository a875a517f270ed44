#include "client/cli/rollout_report.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"

#include "client/cli/words.h"
#include "core/base/text.h"

namespace torchd::cli {
namespace {

constexpr size_t kValueShown = 60;

std::string Percent(double ratio) {
  return ratio >= 1 && ratio < 1e4 ? absl::StrFormat("%.0f%%", 100 * ratio)
                                   : absl::StrFormat("%.3g%%", 100 * ratio);
}

std::string Milliseconds(const google::protobuf::Duration& time) {
  return absl::StrFormat("%.3g ms",
                         (1e3 * static_cast<double>(time.seconds())) + (time.nanos() / 1e6));
}

std::string Outcome(const v1::Change& change, const Invocation& given) {
  const std::string& command = given.command;
  const std::string version = absl::StrCat("version ", change.version());
  if (change.replayed()) return "this request was already carried out, with " + version;
  if (command == "unload") return "unloaded";
  if (command == "delete") return "deleted";
  if (command == "label") {
    return change.version() == 0
               ? "removed the label " + Quote(given.label)
               : absl::StrCat("the label ", Quote(given.label), " names ", version);
  }
  if (command == "canary" || command == "shadow") {
    if (change.version() == 0) return "there is no " + command + " now";
    return absl::StrCat(version, command == "shadow" ? " gets a copy of " : " gets ",
                        *given.percent, "% of the traffic");
  }
  const std::string is = version + (change.dry_run() ? " would be" : " is");
  if (change.staged()) {
    return is + (given.push.stage ? " staged; `canary`, `shadow` or `activate` gives it traffic"
                                  : " staged, because the model is held; `resume` activates it");
  }
  const bool is_new =
      change.previous_version() != 0 && change.previous_version() != change.version();
  return absl::StrCat(
      is, " serving", is_new ? absl::StrCat(" (was ", change.previous_version(), ")") : "",
      command == "rollback" ? "; held until the next push, activate or resume" : "");
}

Row RowFor(const v1::VersionDiff::Tensor& tensor) {
  const std::string& name = tensor.name();
  if (!tensor.has_before()) return {name, TypeOf(tensor.after()), "added"};
  if (!tensor.has_after()) return {name, TypeOf(tensor.before()), "removed"};
  std::string type = TypeOf(tensor.before());
  if (type != TypeOf(tensor.after())) {
    absl::StrAppend(&type, " -> ", TypeOf(tensor.after()));
    if (tensor.changed_values() == 0) return {name, type};
  }
  return {name, type, absl::StrCat(tensor.changed_values()),
          absl::StrFormat("%.4g", tensor.largest_change()), Percent(tensor.relative_change())};
}

std::string TableOf(const google::protobuf::RepeatedPtrField<v1::VersionDiff::Text>& changes,
                    const char* title) {
  std::vector<Row> rows = {{title, "BEFORE", "AFTER"}};
  for (const v1::VersionDiff::Text& change : changes) {
    rows.push_back({change.key(),
                    change.has_before() ? Shortened(change.before(), kValueShown) : "(none)",
                    change.has_after() ? Shortened(change.after(), kValueShown) : "(none)"});
  }
  return changes.empty() ? "" : "\n" + FormatTable(rows);
}

std::string CanaryTable(const v1::ListVersionsResponse& reply) {
  const v1::Share& canary = reply.model().canary();
  std::vector<Row> rows = {{"VERSION", "STATE", "TRAFFIC", "REQUESTS", "ERRORS"}};
  for (const v1::VersionInfo& version : reply.versions()) {
    const bool is_canary = version.version() == canary.version();
    if (!is_canary && version.state() != v1::VERSION_STATE_CURRENT) continue;
    rows.push_back(
        {absl::StrCat(version.version()), Word(v1::VersionState_Name(version.state())),
         absl::StrCat(is_canary ? canary.percent() : 100 - canary.percent(), "%"),
         absl::StrCat(version.requests()),
         absl::StrCat(version.errors(), version.non_finite() == 0
                                            ? ""
                                            : absl::StrCat(" (", version.non_finite(),
                                                           " with NaN or an infinity)"))});
  }
  return FormatTable(rows);
}

std::string ShadowTable(const v1::ListVersionsResponse& reply) {
  const v1::ShadowReport& report = reply.shadow();
  std::vector<Row> rows = {
      {"shadow", absl::StrCat("version ", reply.model().shadow().version(), ", on ",
                              reply.model().shadow().percent(), "% of the traffic of version ",
                              reply.model().current_version())},
      {"compared", absl::StrCat(report.compared())},
      {"mismatched", absl::StrCat(report.mismatched())},
      {"errors", absl::StrCat(report.errors())},
      {"dropped", absl::StrCat(report.dropped())}};
  if (!report.last_error().empty()) rows.push_back({"last error", report.last_error()});
  if (report.compared() + report.mismatched() > 0) {
    rows.push_back({"latency", absl::StrCat(Milliseconds(report.latency()), " a run, against ",
                                            Milliseconds(report.live_latency()), " live")});
  }
  if (report.compared() > 0) {
    rows.push_back(
        {"distance",
         absl::StrFormat("%s on average, %s at most; the largest change of a value is %.4g",
                         Percent(report.mean_relative_change()),
                         Percent(report.largest_relative_change()), report.largest_change())});
  }
  return FormatTable(rows);
}

std::string ConditionOf(const v1::Replica& member) {
  if (member.live()) return member.ready() ? "ready" : "not ready";
  return "silent for " + absl::FormatDuration(absl::Seconds(member.silent_for().seconds()));
}

std::string WhatItServes(const v1::Replica& member, const std::string& name) {
  const auto model = std::ranges::find(member.models(), name, &v1::Replica::Model::name);
  if (model == member.models().end()) return "does not have the model yet";
  const std::string serves = model->version() != 0
                                 ? absl::StrCat("serves version ", model->version())
                                 : "serves no version";
  return model->failed_generation() == 0 ? serves + ", and has yet to catch up"
                                         : absl::StrCat(serves, "; ", model->problem());
}

}  // namespace

std::string ForPeople(const v1::Change& change, const Invocation& given) {
  std::string text = absl::StrCat(Printable(change.model()), ": ", Outcome(change, given),
                                  change.dry_run() ? "; nothing was changed\n" : "\n");
  for (const std::string& note : change.notes())
    absl::StrAppend(&text, "  ", Printable(note), "\n");
  if (change.reused_bytes() > 0) {
    absl::StrAppend(&text, "  sent ", HumanBytes(change.received_bytes()), " of ",
                    HumanBytes(change.received_bytes() + change.reused_bytes()), "\n");
  }
  return change.has_diff() ? absl::StrCat(text, "\n", ForPeople(change.diff())) : text;
}

std::string ForPeople(const v1::VersionDiff& diff) {
  std::string text = absl::StrCat("from version ", diff.before(), " to ", diff.after(), ": ",
                                  diff.module_changed() ? "the module changed; " : "");
  if (diff.problem().empty()) {
    absl::StrAppend(&text, diff.tensors_size(), " of ",
                    Counted(diff.tensors_size() + diff.unchanged_tensors(), "tensor"),
                    " changed\n");
  } else {
    absl::StrAppend(&text, "the tensors cannot be compared, as ", Printable(diff.problem()), "\n");
  }
  std::vector<Row> rows = {{"TENSOR", "TYPE", "VALUES CHANGED", "LARGEST", "RELATIVE"}};
  for (const v1::VersionDiff::Tensor& tensor : diff.tensors()) rows.push_back(RowFor(tensor));
  return absl::StrCat(text, diff.tensors().empty() ? "" : "\n" + FormatTable(rows),
                      TableOf(diff.metadata(), "METADATA"), TableOf(diff.assets(), "ASSET"),
                      TableOf(diff.config(), "CONFIG"));
}

std::string ForPeople(const v1::Event& event) {
  const std::string detail = OnOneLine(event.detail());
  return absl::StrFormat("%s  %s  %-9s  %s%s%s\n", LocalTime(event.time()),
                         Printable(event.model()), Printable(event.action()), Printable(detail),
                         event.message().empty() ? "" : ": " + Printable(event.message()),
                         event.author().empty() ? "" : " [by " + Printable(event.author()) + "]");
}

std::string ForPeople(const v1::ListVersionsResponse& reply, const Invocation& given) {
  const bool is_canary = given.command == "canary";
  if (!(is_canary ? reply.model().has_canary() : reply.model().has_shadow()))
    return absl::StrCat(Printable(reply.model().name()), ": there is no ", given.command, "\n");
  return is_canary ? CanaryTable(reply) : ShadowTable(reply);
}

std::string ForPeople(const v1::GetFleetResponse& fleet) {
  std::vector<Row> rows = {{"REPLICA", "CONDITION", "MODEL", "STATE", "VERSION", "DIGEST"}};
  bool has_problem = false;
  for (const v1::Replica& member : fleet.replicas()) {
    if (member.models().empty()) rows.push_back({member.name(), ConditionOf(member)});
    for (const v1::Replica::Model& model : member.models()) {
      rows.push_back({member.name(), ConditionOf(member), model.name(),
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
  for (const v1::Replica& member : fleet.replicas()) {
    if (!member.live()) silent.emplace_back(member.name());
  }
  if (behind == 0) {
    return absl::StrCat("it has reached ", Counted(live, "live member"),
                        silent.empty() ? "" : "; silent: " + QuoteList(silent));
  }
  std::string text =
      absl::StrCat("the change to ", Quote(change.model()), " is stored, but has not reached ",
                   behind, " of ", Counted(live, "live member"), ":");
  for (const v1::Replica& member : fleet.replicas()) {
    if (member.behind())
      absl::StrAppend(&text, "\n  ", member.name(), " ", WhatItServes(member, change.model()));
  }
  return FailedPrecondition(text);
}

}  // namespace torchd::cli
