// torchctl's command line. Exit status: 0 done, 1 refused or failed, 2 wrong usage.
#include <sys/stat.h>
#include <unistd.h>

#include <exception>
#include <iostream>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "core/format/text.h"

namespace torchd::cli {
namespace {

void AddCommands(CLI::App& app, Invocation& given) {
  const CLI::Validator version_number = CLI::Range(int64_t{1}, INT64_MAX).description("");
  const auto about_model = [&](const char* name, const char* help) {
    CLI::App* command = app.add_subcommand(name, help);
    command->add_option("MODEL", given.model)->required()->type_name("");
    return command;
  };
  const auto about_version = [&](const char* name, const char* help) {
    CLI::App* command = about_model(name, help);
    command->add_option("--version", given.version, "Not the current version, but this one")
        ->check(version_number)
        ->type_name("N");
    return command;
  };
  const auto change = [&](const char* name, const char* help) {
    CLI::App* command = about_model(name, help);
    command->add_option("--if-current", given.if_current, "Refuse unless this version is current")
        ->check(CLI::Range(int64_t{0}, INT64_MAX).description(""))
        ->type_name("N");
    command
        ->add_option("--request-id", given.request_id,
                     "A retry with the same id changes nothing more")
        ->type_name("ID");
    return command;
  };

  const auto assignment = [](const std::string& text) {
    return absl::StrContains(text, '=') ? "" : Quote(text) + " is not NAME=VALUE";
  };

  app.add_subcommand("list", "List the models");
  about_version("describe", "Show a model's version, inputs and outputs");
  CLI::App* predict = about_version("predict", "Run a model");
  predict->add_option("INPUTS", given.inputs, "VALUE is a .npy or .json file, or inline JSON")
      ->type_name("NAME=VALUE")
      ->check(assignment);
  predict->add_option("--kind", given.kinds, "Give an input a kind; may be repeated")
      ->type_name("NAME=KIND")
      ->allow_extra_args(false)
      ->check(assignment);
  predict->add_option("--method", given.method, "Not the default method, but this one")
      ->type_name("NAME");
  CLI::App* push = change("push", "Make a safetensors checkpoint the next version");
  push->add_option("FILE_OR_FOLDER", given.path, "A folder stands for its model.safetensors")
      ->required()
      ->type_name("");
  push->add_flag("--automatic", given.automatic,
                 "Only stage the version if the model is held; for trainers");
  about_version("pull", "Download a version's checkpoint")
      ->add_option("-o,--output", given.path, "A folder stands for its model.safetensors")
      ->required()
      ->type_name("FILE_OR_FOLDER");
  about_version("inspect", "Show a module's tree, tensors, methods and graphs");
  about_version("export", "Write a TorchScript file with a version's weights inside")
      ->add_option("-o,--output", given.path, "A folder stands for its model.pt")
      ->required()
      ->type_name("FILE_OR_FOLDER");
  about_model("versions", "List a model's versions");
  change("activate", "Make a stored version current")
      ->add_option("N", given.version)
      ->required()
      ->check(version_number)
      ->type_name("");
  change("rollback", "Go back to the version before, and hold the model");
  change("resume", "End a hold, and activate the newest version that it staged");
  change("load", "Load a model, or take in its folder's changes now");
  change("unload", "Stop serving a model; its versions are kept");
}

void AddGlobalOptions(CLI::App& app, Invocation& given) {
  app.set_version_flag("--version", "torchctl " TORCHD_VERSION);
  app.add_option("--server", given.server, "torchd's gRPC address")
      ->envname("TORCHD_SERVER")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  app.add_flag("--json", given.json, "Print JSON, for scripts");
  const auto parse_timeout = [&given](const std::string& text) {
    if (!absl::ParseDuration(text, &given.timeout) || given.timeout <= absl::ZeroDuration()) {
      throw CLI::ValidationError(
          "--timeout", Quote(text) + " is not a time with its unit, such as 500ms or 30s");
    }
  };
  app.add_option_function<std::string>("--timeout", parse_timeout,
                                       "Give up on a call after this long")
      ->type_name("TIME");
}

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
  CLI::App app("Talks to torchd.", "torchctl");
  app.fallthrough()->require_subcommand(0, 1);
  Invocation given;
  AddGlobalOptions(app, given);
  AddCommands(app, given);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return 2;
  }
  given.command = app.get_subcommands()[0]->get_name();
  const bool downloads = given.command == "pull" || given.command == "export";
  if (downloads && given.path == "-") given.path = "/dev/stdout";
  const absl::StatusOr<std::string> output = Run(given);
  if (!output.ok()) {
    PrintError(output.status(), given.json);
    return 1;
  }
  // A file that was written to standard output must have it to itself.
  std::ostream& out = downloads && IsStandardOutput(given.path) ? std::cerr : std::cout;
  return out << *output << std::flush ? 0 : 1;
}

}  // namespace
}  // namespace torchd::cli

int main(int argc, char** argv) {
  try {
    return torchd::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "torchctl: " << error.what() << '\n';
    return 1;
  }
}
