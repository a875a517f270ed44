// The handler allocates nothing, as the heap may be what is broken.
#include "server/crash_report.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <csignal>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

#include "core/version/activity.h"

namespace torchd {
namespace {

constexpr std::array kCrashSignals = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};

bool reports_json = false;
std::optional<absl::TimeZone> report_zone;
std::array<struct sigaction, NSIG> earlier_actions;

class CrashLine {
 public:
  template <typename... Parts>
  void Add(const Parts&... parts) {
    (AddText(absl::AlphaNum(parts).Piece()), ...);
  }

  // Replaces the characters that could end the line or a JSON string.
  void AddName(std::string_view name) {
    for (const char c : name.substr(0, 200)) {
      const bool is_plain = c >= ' ' && c <= '~' && c != '"' && c != '\\';
      AddText(is_plain ? std::string_view(&c, 1) : "?");
    }
  }

  void Write(std::string_view end) {
    size_ += end.copy(text_.data() + size_, kRoomForEnd);
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text_.data(), size_);
  }

 private:
  static constexpr size_t kRoomForEnd = 8;

  void AddText(std::string_view text) {
    size_ += text.copy(text_.data() + size_, text_.size() - kRoomForEnd - size_);
  }

  std::array<char, 4096> text_{};
  size_t size_ = 0;
};

void AddTime(CrashLine& line) {
  const absl::TimeZone::CivilInfo now = report_zone.value_or(absl::UTCTimeZone()).At(absl::Now());
  std::array<char, 32> text{};
  absl::SNPrintF(text.data(), text.size(), "%d-%02d-%02d%c%02d:%02d:%02d.%03d", now.cs.year(),
                 now.cs.month(), now.cs.day(), reports_json ? 'T' : ' ', now.cs.hour(),
                 now.cs.minute(), now.cs.second(), absl::ToInt64Milliseconds(now.subsecond));
  line.Add(text.data());
}

void AddActivity(const Activity::Facts& facts, CrashLine& line) {
  line.Add(facts.inputs != nullptr ? " running" : " loading", " model '");
  line.AddName(facts.model);
  line.Add("' version ", facts.version);
  if (facts.inputs == nullptr) return;
  line.Add(" on ", facts.request_ids.empty() ? "a request" : "request '");
  line.AddName(facts.request_ids);
  line.Add(facts.request_ids.empty() ? "" : "'", " with");
  for (const NamedValue& input : *facts.inputs) {
    line.Add(" ");
    line.AddName(input.name);
    if (input.tensor() == nullptr) continue;
    line.Add("=", c10::toString(input.tensor()->scalar_type()), "[");
    for (const char* comma = ""; const int64_t size : input.tensor()->sizes())
      line.Add(std::exchange(comma, ","), size);
    line.Add("]");
  }
}

void LeaveMarker(const std::string& path) {
  std::array<char, PATH_MAX> folder{};
  path.copy(folder.data(), std::min(path.rfind('/'), folder.size() - 1));
  mkdir(folder.data(), S_IRWXU);
  close(open(path.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR));
}

void OnCrash(int signal, siginfo_t* info, void* /*context*/) {
  // A second thread that crashes waits for the first to end the process.
  static std::atomic<pid_t> reporter = 0;
  if (pid_t first = 0; !reporter.compare_exchange_strong(first, gettid()) && first != gettid())
    sleep(5);
  sigaction(signal, &earlier_actions[signal], nullptr);
  CrashLine line;
  line.Add(reports_json ? R"({"time":")" : "");
  AddTime(line);
  line.Add(reports_json ? R"(Z","level":"fatal","message":")" : " FATAL   ", "crashed with signal ",
           signal);
  int suspects = 0;
  const std::string* marker = nullptr;
  Activity::ForEachSuspect([&](const Activity::Facts& facts) {
    line.Add(suspects++ == 0 ? " while" : ", or while");
    AddActivity(facts, line);
    marker = &facts.crash_marker;
  });
  const bool is_own_fault = info->si_code > 0 || info->si_pid == getpid();
  if (is_own_fault && suspects == 1 && !marker->empty()) LeaveMarker(*marker);
  line.Write(reports_json ? "\"}\n" : "\n");
  (void)std::raise(signal);
}

}  // namespace

void ReportCrashes(bool as_json) {
  reports_json = as_json;
  report_zone = as_json ? absl::UTCTimeZone() : absl::LocalTimeZone();
  struct sigaction action{};
  action.sa_sigaction = OnCrash;
  action.sa_flags = SA_ONSTACK | SA_SIGINFO;
  for (const int signal : kCrashSignals) sigaction(signal, &action, &earlier_actions[signal]);
}

}  // namespace torchd
