// torchd's command line.
#include <climits>
#include <exception>
#include <iostream>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/str_replace.h"

#include "core/format/text.h"
#include "server/daemon.h"
#include "server/logging.h"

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

void AddDuration(CLI::App& app, const std::string& flag, absl::Duration& duration,
                 const std::string& help) {
  const auto parse = [flag, &duration](const std::string& text) {
    if (!absl::ParseDuration(text, &duration) || duration < absl::ZeroDuration()) {
      throw CLI::ValidationError(
          flag, Quote(text) + " is not a time with its unit, such as 500ms or 30s");
    }
  };
  app.add_option_function<std::string>(flag, parse, help)
      ->type_name("TIME")
      ->default_str(absl::FormatDuration(duration));
}

CLI::Option* AddSize(CLI::App& app, const std::string& flag, uint64_t& bytes,
                     const std::string& help) {
  return app.add_option(flag, bytes, help)
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE")
      ->default_str(absl::StrReplaceAll(HumanBytes(bytes), {{".0 ", ""}}));
}

void AddOptions(CLI::App& app, DaemonOptions& options) {
  app.set_version_flag("--version", "torchd " TORCHD_VERSION);
  app.add_option("PATH", options.paths,
                 "A folder of model folders, one model folder, or one model file; with --state-dir "
                 "there need be none")
      ->type_name("");
  app.add_option(
         "--state-dir", options.state_dir,
         "Where versions are kept; by default under $XDG_STATE_HOME/torchd, keyed by the PATHs")
      ->type_name("DIR");
  app.add_option("--library", options.libraries,
                 "A shared library of C++ modules or operators to load; may be repeated")
      ->allow_extra_args(false)
      ->type_name("FILE");
  AddAddress(app, "--grpc", options.grpc, "Where to serve gRPC");
  AddAddress(app, "--http", options.http, "Where to serve the HTTP health probes");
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
  AddSize(app, "--max-message-size", options.max_message_bytes, "The largest request, under 2GiB")
      ->check(CLI::Range(1024, INT_MAX).description(""));
  AddSize(app, "--max-upload-size", options.max_upload_bytes,
          "The largest checkpoint that can be pushed");
  AddSize(app, "--max-queued-size", options.max_queued_bytes,
          "The inputs of all waiting requests together");
  AddSize(app, "--max-pool-size", options.max_pooled_bytes, "Idle tensor buffers kept for reuse");
  AddDuration(app, "--poll-interval", options.poll_interval,
              "How often to look for changed files; 0 for never");
  AddDuration(app, "--drain-delay", options.drain_delay,
              "After SIGTERM, how long to go on accepting calls while not ready");
  AddDuration(app, "--drain-timeout", options.drain_timeout,
              "Then, how long accepted calls have to finish");
  app.add_option_function<std::string>(
         "--ready-when",
         [&](const std::string& when) { options.ready_when_any_serves = when == "any"; },
         "Whether all models must be serving for the daemon to be ready, or any one")
      ->check(CLI::IsMember({"all", "any"}).description(""))
      ->type_name("all|any")
      ->default_str("all");
  app.add_flag("--allow-module-upload", options.allow_module_upload,
               "Allow `torchctl push --create`, with which an admin can run any code here");
  app.add_flag(
      "--insecure-admin", options.insecure_admin,
      "Allow admin calls and downloads from anyone who can reach a --grpc address beyond loopback");
}

int Main(int argc, char** argv) {
  CLI::App app("Serves PyTorch models over gRPC, and swaps their weights under load.", "torchd");
  app.get_formatter()->column_width(36);
  DaemonOptions options;
  AddOptions(app, options);
  try {
    app.parse(argc, argv);
    if (options.paths.empty() && options.state_dir.empty()) throw CLI::RequiredError("PATH");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  StartLogging();
  const absl::Status status = RunDaemon(options);
  if (!status.ok()) std::cerr << "torchd: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace torchd

int main(int argc, char** argv) {
  try {
    return torchd::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "torchd: " << error.what() << '\n';
    return 1;
  }
}
