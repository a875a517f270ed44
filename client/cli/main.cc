// torchctl. Exit status: 0 done, 1 refused or failed, 2 wrong usage.
#include <openssl/crypto.h>
#include <sys/stat.h>
#include <unistd.h>

#include <exception>
#include <iostream>
#include <string>

#include "absl/strings/str_split.h"

#include "client/cli/command_line.h"
#include "client/cli/commands.h"
#include "client/cli/json_report.h"
#include "core/base/text.h"

namespace torchd::cli {
namespace {

void PrintError(const absl::Status& error, bool json) {
  if (json) std::cout << ErrorAsJson(error);
  std::cerr << "torchctl: ";
  for (const std::string_view line : absl::StrSplit(error.message(), '\n'))
    std::cerr << Printable(line) << '\n';
}

bool IsStandardOutput(const std::string& path) {
  struct stat file{};
  struct stat output{};
  return stat(path.c_str(), &file) == 0 && fstat(STDOUT_FILENO, &output) == 0 &&
         file.st_dev == output.st_dev && file.st_ino == output.st_ino;
}

int Main(int argc, char** argv) {
  Invocation given;
  if (const std::optional<int> exit_status = ParseCommandLine(argc, argv, given))
    return *exit_status;
  const bool downloads = given.command == "pull" || given.command == "export";
  if (downloads && given.path == "-") given.path = "/dev/stdout";
  const absl::StatusOr<std::string> output = Run(given);
  if (!output.ok()) {
    PrintError(output.status(), given.json);
    return 1;
  }
  // If the download went to standard output, the report must not be mixed into it.
  std::ostream& out = downloads && IsStandardOutput(given.path) ? std::cerr : std::cout;
  return out << *output << std::flush ? 0 : 1;
}

}  // namespace
}  // namespace torchd::cli

int main(int argc, char** argv) {
  // gRPC's threads may outlive main, so OpenSSL must not be torn down at exit.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  try {
    return torchd::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "torchctl: " << error.what() << '\n';
    return 1;
  }
}
