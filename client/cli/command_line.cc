#include "client/cli/command_line.h"

#include <iostream>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "flags/flags.h"

#include "client/cli/completion.h"
#include "core/base/text.h"

namespace torchd::cli {
namespace {

// For a version's number or label.
CLI::Option* AddVersion(CLI::App* command, const std::string& name, std::string& version,
                        const std::string& help) {
  const auto check = [](const std::string& text) {
    int64_t number = 0;
    const bool is_label = text.find_first_not_of("0123456789+- ") != std::string::npos;
    if (is_label || (absl::SimpleAtoi(text, &number) && number > 0)) return std::string();
    return Quote(text) + " is neither a version's number nor a label";
  };
  return command->add_option(name, version, help)
      ->check(check)
      ->type_name(name[0] == '-' ? "N|LABEL" : "");
}

CLI::Option* AddRepeated(CLI::App* command, const std::string& name,
                         std::vector<std::string>& values, const std::string& type,
                         const std::string& help) {
  return command->add_option(name, values, help + "; may be repeated")
      ->type_name(type)
      ->allow_extra_args(false);
}

class Commands {
 public:
  Commands(CLI::App& app, Invocation& given) : app_(app), given_(given) {
    app.add_subcommand("list", "List the models");
    AboutVersion("describe", "Show a model's version, inputs and outputs");
    AddPredict();
    AddPush();
    AddDownloads();
    AddHistory();
    AddRouting();
    Change("load", "Load a model, or take in its folder's changes now");
    Change("unload", "Stop serving a model; its versions are kept");
    Change("delete", "Remove a model and all its versions");
    app.add_subcommand("fleet", "Show what each member of a fleet serves");
    app.add_subcommand("memory", "Show where the daemon's memory is");
    app.add_subcommand("completion", "Print a script that completes torchctl's commands in a shell")
        ->add_option("SHELL", given_.shell, "bash, zsh or fish")
        ->required()
        ->check(CLI::IsMember({"bash", "zsh", "fish"}).description(""))
        ->type_name("");
  }

 private:
  CLI::App* AboutModel(const char* name, const char* help) {
    CLI::App* command = app_.add_subcommand(name, help);
    command->add_option("MODEL", given_.model)->required()->type_name("");
    return command;
  }

  CLI::App* AboutVersion(const char* name, const char* help) {
    CLI::App* command = AboutModel(name, help);
    AddVersion(command, "--version,--label", given_.version,
               "Not the current version, but this one");
    return command;
  }

  CLI::App* Change(const char* name, const char* help) {
    CLI::App* command = AboutModel(name, help);
    client::ChangeOptions& options = given_.change;
    command->add_option("-m,--message", options.message, "Why; kept with the event")
        ->type_name("TEXT");
    command->add_option("--if-current", options.if_current, "Refuse unless this version is current")
        ->check([](const std::string& text) {
          int64_t number = 0;
          return absl::SimpleAtoi(text, &number) && number >= 0
                     ? ""
                     : Quote(text) + " is not a version's number";
        })
        ->type_name("N");
    command
        ->add_option("--request-id", options.request_id,
                     "A retry with the same id changes nothing more")
        ->type_name("ID");
    CLI::Option* wait = command->add_flag(
        "--wait", given_.wait, "Return when all live members have it, or name those that don't");
    AddDuration(*command, "--wait-timeout", given_.wait_timeout, absl::ZeroDuration(),
                "Name them after this long")
        ->default_str(absl::FormatDuration(given_.wait_timeout))
        ->needs(wait);
    return command;
  }

  void AddPredict() {
    const auto assignment = [](const std::string& text) {
      return absl::StrContains(text, '=') ? "" : Quote(text) + " is not NAME=VALUE";
    };
    CLI::App* predict = AboutVersion("predict", "Run a model");
    predict
        ->add_option("INPUTS", given_.inputs,
                     "VALUE is a .npy or .json file, inline JSON, a text, or an image's file")
        ->type_name("NAME=VALUE")
        ->check(assignment);
    AddRepeated(predict, "--kind", given_.kinds, "NAME=KIND", "Give an input a kind")
        ->check(assignment);
    AddRepeated(predict, "--output", given_.outputs, "NAME", "Ask only for this output");
    predict->add_option("--method", given_.method, "Not the default method, but this one")
        ->type_name("NAME");
    predict
        ->add_option("--routing-key", given_.routing_key,
                     "The same key stays on one side of a canary")
        ->type_name("KEY");
    predict->add_option("--priority", given_.priority, "Higher goes first; the default is 0")
        ->type_name("N");
    predict
        ->add_option("--request-id", given_.change.request_id,
                     "Names the request in the daemon's log")
        ->type_name("ID");
  }

  void AddPush() {
    CLI::App* push = Change("push", "Make a checkpoint the next version");
    client::PushOptions& options = given_.push;
    push->add_option("FILE_OR_FOLDER", given_.path,
                     "A safetensors or torch.save file, a shard index, or a folder with one")
        ->required()
        ->type_name("");
    push->add_flag("--dry-run", options.dry_run, "Say what would change, and change nothing");
    push->add_flag("--stage", options.stage, "Keep the version without giving it traffic");
    push->add_flag("--automatic", options.automatic,
                   "Only stage the version if the model is held; for trainers");
    AddRepeated(push, "--label", options.labels, "NAME", "Have this label name the version");
    CLI::Option* partial =
        push->add_flag("--partial", options.partial, "Update only the tensors in the file");
    AddVersion(push, "--base", given_.version,
               "Build a partial push or an adapter on this version, not the current one");
    push->add_flag("--create", given_.create,
                   "Send a model folder's module and config too; the model need not exist")
        ->excludes(partial)
        ->excludes("--base");
    push->add_option("--key", options.key,
                     "The nested dict that holds the weights, where several could")
        ->type_name("KEY");
    AddRepeated(push, "--ignore", options.ignore, "PATTERN",
                "Pass over extra tensors; '*' matches anything");
    push->add_flag("--allow-narrowing", options.allow_narrowing,
                   "Round floats to the module's narrower dtype, unless they overflow");
    push->add_flag("--allow-non-finite", options.allow_non_finite,
                   "Accept NaN and new infinities in the weights");
    push->add_flag("--allow-sparse", options.allow_sparse,
                   "Accept a file with holes, which otherwise counts as unfinished");
    push->add_flag("--whole", options.whole, "Send every byte, even those that the server has");
  }

  void AddDownloads() {
    CLI::App* pull = AboutVersion("pull", "Download a version's checkpoint, as it was pushed");
    pull->add_option("-o,--output", given_.path, "Shards need a folder")
        ->required()
        ->type_name("FILE_OR_FOLDER");
    pull->add_flag("--fitted", given_.pull.fitted,
                   "One safetensors file, with the module's names and dtypes");
    AddRepeated(pull, "--tensor", given_.pull.tensors, "PATTERN",
                "One safetensors file with only these; '*' matches anything");
    AboutVersion("inspect", "Show a module's tree, tensors, methods and graphs");
    AboutVersion("export", "Write the module's file with a version's weights inside")
        ->add_option("-o,--output", given_.path, "A folder stands for its model.pt")
        ->required()
        ->type_name("FILE_OR_FOLDER");
  }

  void AddHistory() {
    AboutModel("versions", "List a model's versions");
    CLI::App* diff =
        AboutModel("diff", "Show how two versions' tensors, metadata and config differ");
    AddVersion(diff, "A", given_.version, "A number or a label")->required();
    AddVersion(diff, "B", given_.other_version, "Likewise; by default the current version");
    CLI::App* watch = app_.add_subcommand("watch", "Show events as they happen");
    watch->add_option("MODEL", given_.watch.model, "By default, all")->type_name("");
    watch->add_option("--history", given_.watch.history, "Start with this many stored events")
        ->check(CLI::Range(int64_t{0}, INT64_MAX).description(""))
        ->type_name("N")
        ->capture_default_str();
    watch->add_flag("--no-follow", given_.watch.history_only, "Stop after those");
  }

  void AddRouting() {
    AddVersion(Change("activate", "Make a stored version current"), "N", given_.version,
               "A number or a label")
        ->required();
    Change("rollback", "End any canary, go back to the version before, and hold the model");
    Change("resume", "End a hold, and activate the newest version that it staged");
    CLI::App* label =
        Change("label", "Have a label name a version, which requests can then ask for");
    label->add_option("NAME", given_.label, "Such as stable")->required()->type_name("");
    CLI::Option* version = AddVersion(label, "N", given_.version, "A number or a label");
    label->add_flag("--remove", given_.off, "Remove the label")->excludes(version);
    label->callback([&given = given_] {
      if (given.version.empty() && !given.off) throw CLI::RequiredError("N or --remove");
    });
    AddShare(Change("canary", "Give a version part of the traffic, or show how it is doing"),
             std::nullopt);
    AddShare(Change("shadow", "Give a version copies of requests, or show how it is doing"), 100);
  }

  void AddShare(CLI::App* command, std::optional<double> usual) {
    CLI::Option* version = AddVersion(command, "N", given_.version, "A number or a label");
    const auto parse = [&given = given_](const std::string& text) {
      double percent = 0;
      if (!absl::SimpleAtod(absl::StripSuffix(text, "%"), &percent) || !(percent >= 0) ||
          percent > 100)
        throw CLI::ValidationError("PERCENT", Quote(text) + " is not a number from 0 to 100");
      given.percent = percent;
    };
    command
        ->add_option_function<std::string>(
            "PERCENT,--percent", parse, usual ? "Of the traffic; by default all" : "Of the traffic")
        ->type_name("")
        ->needs(version);
    command->add_flag("--off", given_.off, "End it")->excludes(version);
    command->callback([&given = given_, usual] {
      if (given.version.empty() || given.percent) return;
      if (!usual) throw CLI::RequiredError("PERCENT");
      given.percent = usual;
    });
  }

  CLI::App& app_;
  Invocation& given_;
};

void AddGlobalOptions(CLI::App& app, Invocation& given) {
  app.set_version_flag("--version", "torchctl " TORCHD_VERSION);
  AddEndpointOptions(app, given.endpoint);
  app.add_flag("--json", given.json, "Print JSON, for scripts");
  AddDuration(app, "--timeout", given.timeout, absl::Nanoseconds(1),
              "Give up on a call after this long");
}

}  // namespace

std::optional<int> ParseCommandLine(int argc, char** argv, Invocation& given) {
  CLI::App app("Talks to torchd.", "torchctl");
  app.fallthrough()->require_subcommand(0, 1);
  AddGlobalOptions(app, given);
  const Commands commands(app, given);
  if (argc > 1 && argv[1] == kCompleteCommand) {
    for (const std::string& word : Complete(app, std::vector<std::string>(argv + 2, argv + argc)))
      std::cout << word << '\n';
    return 0;
  }
  for (CLI::App* command : app.get_subcommands({}))
    NameVariables(*command, "TORCHD_" + command->get_name());
  NameVariables(app, "TORCHD");
  // A command without a --version flag would pass it up to torchctl, which prints its own version.
  const auto misplaces_version = [&] {
    return app.count("--version") > 0 && !app.get_subcommands().empty();
  };
  try {
    ParseWithVariables(app, argc, argv);
  } catch (const CLI::ParseError& error) {
    if (!misplaces_version()) return app.exit(error) == 0 ? 0 : 2;
  }
  if (misplaces_version()) {
    const std::string& command = app.get_subcommands()[0]->get_name();
    std::cerr << '`' << command << "` takes no --version; run `torchctl " << command
              << " --help`\n";
    return 2;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return 2;
  }
  given.command = app.get_subcommands()[0]->get_name();
  return std::nullopt;
}

}  // namespace torchd::cli
