#include "server/command_line.h"

#include <algorithm>
#include <climits>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "flags/flags.h"

#include "core/store/store.h"

namespace torchd {
namespace {

void AddAddress(CLI::App& app, const std::string& flag, Address& address, const std::string& help) {
  const auto parse = [flag, &address](const std::string& text) {
    const absl::StatusOr<Address> parsed = Address::Parse(text);
    if (!parsed.ok()) throw CLI::ValidationError(flag, std::string(parsed.status().message()));
    address = *parsed;
  };
  app.add_option_function<std::string>(flag, parse, help)
      ->type_name("HOST:PORT")
      ->default_str(address.ToString());
}

void AddTime(CLI::App& app, const std::string& flag, absl::Duration& duration,
             const std::string& help) {
  AddDuration(app, flag, duration, absl::ZeroDuration(), help)
      ->default_str(absl::FormatDuration(duration));
}

void AddSize(CLI::App& app, const std::string& flag, uint64_t& bytes, const std::string& help,
             uint64_t least = 0, uint64_t most = UINT64_MAX) {
  const auto parse = [=, &bytes](const std::string& text) {
    const std::optional<uint64_t> size = ParseSize(text);
    if (!size)
      throw CLI::ValidationError(flag, Quote(text) + " is not a size, such as 64MB or 64MiB");
    if (*size < least || *size > most) {
      throw CLI::ValidationError(flag, absl::StrCat(Quote(text), " is not in the range from ",
                                                    least, " to ", most, " bytes"));
    }
    bytes = *size;
  };
  app.add_option_function<std::string>(flag, parse, help)
      ->type_name("SIZE")
      ->default_str(absl::StrReplaceAll(HumanBytes(bytes), {{".0 ", ""}}));
}

// The words may be in any letter case.
template <typename Value>
void AddChoice(CLI::App& app, const std::string& flag, Value& value,
               std::type_identity_t<std::vector<std::pair<std::string, Value>>> choices,
               const std::string& help) {
  const std::string words = absl::StrJoin(
      choices, "|", [](std::string* out, const auto& choice) { *out += choice.first; });
  const std::string usual =
      std::ranges::find(choices, value, &std::pair<std::string, Value>::second)->first;
  const auto parse = [flag, words, choices = std::move(choices), &value](const std::string& text) {
    const auto found = std::ranges::find_if(
        choices, [&](const auto& choice) { return absl::EqualsIgnoreCase(choice.first, text); });
    if (found == choices.end())
      throw CLI::ValidationError(flag, Quote(text) + " is not one of " + words);
    value = found->second;
  };
  app.add_option_function<std::string>(flag, parse, help)->type_name(words)->default_str(usual);
}

void AddStoreOptions(CLI::App& app, DaemonOptions& options) {
  CLI::Option* folder =
      app.add_option(
             "--state-dir", options.state_dir,
             "Where versions are kept; by default under $XDG_STATE_HOME/torchd, keyed by the PATHs")
          ->type_name("DIR");
  const auto parse = [&options](const std::string& text) {
    const absl::StatusOr<BucketAddress> address = BucketAddress::Parse(text);
    if (!address.ok())
      throw CLI::ValidationError("--store", std::string(address.status().message()));
    options.bucket = *address;
  };
  CLI::Option* bucket =
      app.add_option_function<std::string>(
             "--store", parse, "Keep versions in a bucket, which any number of daemons can share")
          ->type_name("s3://BUCKET/PREFIX")
          ->excludes(folder);
  app.add_flag("--read-only", options.read_only,
               "Keep no versions and refuse changes: the model folders are the only truth")
      ->excludes(folder, bucket);
  app.add_option("--replica-name", options.replica_name,
                 "In `torchctl fleet`; by default the host's name and the gRPC port")
      ->check([](const std::string& name) {
        return CheckModelName(name).ok()
                   ? ""
                   : "a name is 1 to 200 printable bytes, with no '/', and no '.' at the start";
      })
      ->type_name("NAME");
}

void AddOptions(CLI::App& app, DaemonOptions& options) {
  app.set_version_flag("--version", "torchd " TORCHD_VERSION);
  app.add_option("PATH", options.paths,
                 "A folder of model folders or a Triton repository, one model folder, or one model "
                 "file; with --state-dir or --store there need be none")
      ->type_name("");
  AddStoreOptions(app, options);
  app.add_option("--library", options.libraries,
                 "A shared library of C++ modules or operators to load; may be repeated")
      ->allow_extra_args(false)
      ->type_name("FILE");
  AddAddress(app, "--grpc", options.grpc, "Where to serve gRPC");
  AddAddress(app, "--http", options.http,
             "Where to serve REST, the health probes and the status page");
  AddAddress(app, "--metrics", options.metrics, "Where to serve /metrics");
  const CLI::Validator count = CLI::Range(1, 4096).description("");
  app.add_option("--workers", options.workers,
                 "Requests or batches run at once; by default one for each CPU")
      ->check(count)
      ->type_name("N");
  app.add_option("--threads", options.threads,
                 "Threads for each worker; by default the CPUs divided by the workers")
      ->check(count)
      ->type_name("N");
  AddSize(app, "--max-message-size", options.max_message_bytes, "The largest request, under 2GiB",
          1024, INT_MAX);
  AddSize(app, "--max-upload-size", options.max_upload_bytes,
          "The largest checkpoint that can be pushed");
  AddSize(app, "--max-queued-size", options.max_queued_bytes,
          "The inputs of all waiting requests together; and apart, the unread replies");
  AddSize(app, "--max-pool-size", options.max_pooled_bytes, "Idle tensor buffers kept for reuse");
  AddSize(app, "--max-memory", options.max_memory_bytes,
          "Refuse loads and stop runs that would pass this, as for the cgroup's limit; 0 for none",
          0, INT64_MAX);
  AddTime(app, "--max-run-time", options.max_run_time,
          "Stop a request's run after this long, unless its model's config says otherwise; 0 for "
          "never");
  AddTime(app, "--max-check-time", options.max_check_time,
          "Stop a run that warms or checks a version after this long; 0 for never");
  AddTime(app, "--poll-interval", options.poll_interval,
          "How often to look for changed files, and at the bucket; 0 for never");
  AddTime(
      app, "--max-connection-age", options.max_connection_age,
      "Ask gRPC clients to reconnect after this long, and so find new fleet members; 0 for never");
  AddTime(app, "--drain-delay", options.drain_delay,
          "After SIGTERM, how long to go on accepting calls while not ready");
  AddTime(app, "--drain-timeout", options.drain_timeout,
          "Then, how long accepted calls have to finish");
  AddChoice(app, "--ready-when", options.ready_when_any_serves, {{"all", false}, {"any", true}},
            "Whether all models must be serving for the daemon to be ready, or any one");
  app.add_flag("--allow-module-upload", options.allow_module_upload,
               "Allow `torchctl push --create`, with which an admin can run any code here");
}

void AddSecurityOptions(CLI::App& app, SecurityOptions& security) {
  // An empty file name, as from a script's unset variable, must not turn the protection off.
  const auto add_file = [&](const char* flag, std::filesystem::path& file, const char* help) {
    return app.add_option(flag, file, help)
        ->check([](const std::string& name) { return name.empty() ? "it names no file" : ""; })
        ->type_name("FILE");
  };
  CLI::Option* certificate =
      add_file("--tls-cert", security.tls.certificate,
               "Serve gRPC and HTTP over TLS, with this PEM certificate chain");
  certificate->needs(
      add_file("--tls-key", security.tls.key, "Its private key")->needs(certificate));
  add_file("--tls-client-ca", security.tls.client_ca,
           "Need a client certificate from one of these authorities, except for health probes")
      ->needs(certificate);
  CLI::Option* access = add_file("--access-file", security.access_file,
                                 "The tokens and certificates that are let in, with their roles");
  app.add_flag(
         "--insecure-admin", security.insecure_admin,
         "Allow admin calls and downloads from anyone who can reach an address beyond loopback")
      ->excludes(access);
  // CLI11 treats an empty environment variable as unset.
  app.final_callback([&app] {
    for (const char* flag : {"--tls-cert", "--tls-key", "--tls-client-ca", "--access-file"}) {
      const CLI::Option& option = *app.get_option(flag);
      const char* value = std::getenv(option.get_envname().c_str());
      if (option.count() == 0 && value != nullptr && *value == '\0')
        throw CLI::ValidationError("$" + option.get_envname(), "it names no file");
    }
  });
}

void AddLogOptions(CLI::App& app, LogOptions& log) {
  using enum absl::LogSeverityAtLeast;
  AddChoice(app, "--log-format", log.json, {{"text", false}, {"json", true}},
            "Lines for people, or one JSON object to a line");
  AddChoice(app, "--log-level", log.level,
            {{"info", kInfo}, {"warning", kWarning}, {"error", kError}},
            "The least that is logged");
  AddChoice(app, "--log-requests", log.requests,
            {{"none", RequestLogging::kNone},
             {"errors", RequestLogging::kErrors},
             {"all", RequestLogging::kAll}},
            "Which inference requests are logged, with their ids");
}

// One variable holds several paths, between colons.
void SplitVariable(const CLI::Option& option, std::vector<std::filesystem::path>& paths) {
  const std::string value = VariableOf(option);
  if (option.results() != std::vector{value}) return;
  paths.clear();
  for (const std::string_view path : absl::StrSplit(value, ':', absl::SkipEmpty()))
    paths.emplace_back(path);
}

}  // namespace

std::optional<int> ParseCommandLine(int argc, char** argv, CommandLine& given) {
  CLI::App app("Serves PyTorch models over gRPC and REST, and swaps their weights under load.",
               "torchd");
  app.get_formatter()->column_width(36);
  DaemonOptions& options = given.daemon;
  AddOptions(app, options);
  AddSecurityOptions(app, options.security);
  AddLogOptions(app, given.log);
  app.add_flag("--check", given.check,
               "Load each model of the PATHs, or a TorchServe .mar, say what blocks it, and exit");
  NameVariables(app, "TORCHD");
  app.get_option("PATH")->envname("TORCHD_PATH");
  try {
    ParseWithVariables(app, argc, argv);
    SplitVariable(*app.get_option("PATH"), options.paths);
    SplitVariable(*app.get_option("--library"), options.libraries);
    if (options.paths.empty() && ((options.state_dir.empty() && !options.bucket) || given.check))
      throw CLI::RequiredError("PATH");
    if (options.bucket && options.poll_interval == absl::ZeroDuration())
      throw CLI::ValidationError(
          "--poll-interval",
          "with --store it cannot be 0, as members poll the bucket for each other's changes");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return std::nullopt;
}

}  // namespace torchd
