// torchd. Exit status: 0 stopped cleanly or passed its check, 1 failed, 2 wrong usage.
#include <openssl/crypto.h>

#include <exception>
#include <iostream>

#include "absl/log/absl_log.h"

#include "core/base/status.h"
#include "server/check/check.h"
#include "server/check/scratch.h"
#include "server/command_line.h"

namespace torchd {
namespace {

absl::StatusOr<bool> Run(const CommandLine& given) {
  if (given.check) {
    const ScratchFolder scratch;
    KeepTemporaryFilesIn(scratch);
    ABSL_RETURN_IF_ERROR(PrepareProcess(given.daemon));
    return Check(given.daemon.paths, std::cout);
  }
  ABSL_RETURN_IF_ERROR(RunDaemon(given.daemon));
  return true;
}

int Main(int argc, char** argv) {
  CommandLine given;
  if (const std::optional<int> exit_status = ParseCommandLine(argc, argv, given))
    return *exit_status;
  // A check's report has all that the log would say.
  if (given.check) given.log.level = absl::LogSeverityAtLeast::kError;
  StartLogging(given.log);
  const absl::StatusOr<bool> passed = Run(given);
  if (!passed.ok() && given.log.json) ABSL_LOG(ERROR) << passed.status().message();
  if (!passed.ok() && !given.log.json) std::cerr << "torchd: " << passed.status().message() << '\n';
  return passed.value_or(false) ? 0 : 1;
}

}  // namespace
}  // namespace torchd

int main(int argc, char** argv) {
  // gRPC's threads may outlive main, so OpenSSL must not be torn down at exit.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  try {
    return torchd::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "torchd: " << error.what() << '\n';
    return 1;
  }
}
