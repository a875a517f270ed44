// What torchd's and torchctl's command lines have in common.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"

#include "core/base/text.h"
#include "core/base/units.h"

namespace torchd {

inline CLI::Option* AddDuration(CLI::App& app, const std::string& flag, absl::Duration& duration,
                                absl::Duration least, const std::string& help) {
  const auto parse = [flag, &duration, least](const std::string& text) {
    const std::optional<absl::Duration> time = ParseTime(text);
    if (!time || *time < least) {
      throw CLI::ValidationError(
          flag, Quote(text) + " is not a time with its unit, such as 500ms or 30s");
    }
    duration = *time;
  };
  return app.add_option_function<std::string>(flag, parse, help)->type_name("TIME");
}

// Gives each --some-flag the variable PREFIX_SOME_FLAG, which counts unless the flag is given.
inline void NameVariables(CLI::App& app, const std::string& prefix) {
  // A command lists its parent's options too.
  const std::vector<CLI::Option*> inherited =
      app.get_parent() != nullptr ? app.get_parent()->get_options() : std::vector<CLI::Option*>();
  for (CLI::Option* option : app.get_options()) {
    if (option->get_lnames().empty() || option == app.get_help_ptr() ||
        option == app.get_version_ptr() || std::ranges::count(inherited, option) > 0)
      continue;
    option->envname(absl::AsciiStrToUpper(
        absl::StrReplaceAll(prefix + "_" + option->get_lnames()[0], {{"-", "_"}})));
  }
}

// Empty if the option has no variable, or the variable is not set.
inline std::string VariableOf(const CLI::Option& option) {
  const char* value = std::getenv(option.get_envname().c_str());
  return value != nullptr ? value : "";
}

// Treats a flag whose variable says "false" as not given, so that it conflicts with no other flag.
inline void UnsetFalseFlags(CLI::App& app) {
  for (const CLI::Option* option : app.get_options()) {
    if (bool truth = true; option->get_expected_min() == 0 &&
                           (absl::EqualsIgnoreCase(VariableOf(*option), "off") ||
                            (absl::SimpleAtob(VariableOf(*option), &truth) && !truth)))
      unsetenv(option->get_envname().c_str());
  }
  for (CLI::App* command : app.get_subcommands({})) UnsetFalseFlags(*command);
}

// Like App::parse, but reports a bad value in a variable, and names the variable. App::parse would
// ignore the value, or blame the flag.
inline void ParseWithVariables(CLI::App& app, int argc, char** argv) {
  const auto for_each_set = [&](const auto& visit) {
    std::vector<CLI::App*> commands = app.get_subcommands();
    commands.push_back(&app);
    for (CLI::App* command : commands) {
      for (CLI::Option* option : command->get_options()) {
        if (!VariableOf(*option).empty()) visit(*option);
      }
    }
  };
  UnsetFalseFlags(app);
  try {
    app.parse(argc, argv);
    for_each_set([](CLI::Option& option) {
      if (option.count() == 0) option.add_result(VariableOf(option))->run_callback();
    });
  } catch (const CLI::ParseError& error) {
    const std::string message = error.what();
    for_each_set([&](const CLI::Option& option) {
      if (error.get_exit_code() != 0 && message.find(option.get_name()) != std::string::npos &&
          option.results() == std::vector{VariableOf(option)})
        throw CLI::ValidationError("$" + option.get_envname(), message);
    });
    throw;
  }
}

}  // namespace torchd
