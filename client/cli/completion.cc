#include "client/cli/completion.h"

#include <algorithm>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "flags/flags.h"

#include "client/cli/endpoint.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace torchd::cli {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(1);

// Bash breaks words at ':' and '=', so the line is split again here.
constexpr std::string_view kBash = R"sh(_torchctl() {
  local line=${COMP_LINE:0:COMP_POINT} words word part
  read -a words <<<"$line"
  [[ $line != *[^\\]' ' ]] || words+=("")
  part=${words[-1]%"$2"}
  COMPREPLY=()
  while IFS= read -r word; do
    printf -v word %q "${word#"$part"}"
    COMPREPLY+=("$word")
  done < <("$1" __complete "${words[@]:1}" 2>/dev/null)
  [[ ${COMPREPLY[0]-} != *= ]] || compopt -o nospace 2>/dev/null
}
complete -o default -F _torchctl torchctl
)sh";

constexpr std::string_view kZsh = R"sh(#compdef torchctl
_torchctl() {
  local -a found
  found=(${(f)"$(${(Q)words[1]} __complete "${(@Q)words[2,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then
    compadd -S '' -- ${(M)found:#*=}
    compadd -- ${found:#*=}
  else
    compset -P '*='
    _files
  fi
}
if [[ $funcstack[1] == _torchctl ]]; then _torchctl "$@"; else compdef _torchctl torchctl; fi
)sh";

constexpr std::string_view kFish = R"sh(function __torchctl_complete
    set -l words (commandline -opc)
    set -l last (commandline -ct)
    $words[1] __complete $words[2..] "$last" 2>/dev/null
end
complete -c torchctl -f -a '(__torchctl_complete)'
complete -c torchctl -F -n 'not count (__torchctl_complete) >/dev/null'
)sh";

// What the words before the last word have set.
struct Typed {
  const CLI::App* command = nullptr;
  const CLI::Option* awaited = nullptr;  // a flag whose value is next
  std::vector<std::string> arguments;
  std::vector<std::string> global_flags;  // as --name=value
};

Typed ReadWords(const CLI::App& app, std::span<const std::string> words) {
  Typed typed;
  for (const std::string& word : words) {
    if (const CLI::Option* flag = std::exchange(typed.awaited, nullptr)) {
      if (flag == app.get_option_no_throw(flag->get_name()))
        typed.global_flags.push_back(flag->get_name() + "=" + word);
    } else if (word.starts_with('-')) {
      flag = typed.command != nullptr ? typed.command->get_option_no_throw(word) : nullptr;
      if (flag == nullptr) flag = app.get_option_no_throw(word);
      if (flag != nullptr && flag->get_expected_min() > 0) {
        typed.awaited = flag;
      } else {
        typed.global_flags.push_back(word);
      }
    } else if (typed.command == nullptr) {
      typed.command = app.get_subcommand_no_throw(word);
    } else {
      typed.arguments.push_back(word);
    }
  }
  return typed;
}

absl::StatusOr<client::Client> ConnectAsTyped(const Typed& typed) {
  CLI::App app;
  Endpoint endpoint;
  AddEndpointOptions(*app.allow_extras(), endpoint);
  NameVariables(app, "TORCHD");
  try {
    app.parse(std::vector(typed.global_flags.rbegin(), typed.global_flags.rend()));
  } catch (const CLI::ParseError& error) {
    return InvalidArgument(error.what());
  }
  return Connect(std::move(endpoint));
}

std::vector<std::string> FlagsOf(const CLI::App& app, const Typed& typed) {
  std::vector<std::string> flags;
  for (const CLI::App* owner : {typed.command, &app}) {
    if (owner == nullptr) continue;
    for (const CLI::Option* option : owner->get_options()) {
      if (typed.command != nullptr && option == app.get_version_ptr()) continue;
      for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
    }
  }
  return flags;
}

// Asks the daemon for names when needed. If the daemon does not answer, there are no candidates.
std::vector<std::string> ValuesOf(const CLI::Option& option, const Typed& typed) {
  const std::string& name = option.get_single_name();
  if (name == "SHELL") return {"bash", "fish", "zsh"};
  const absl::StatusOr<client::Client> patient = ConnectAsTyped(typed);
  if (!patient.ok()) return {};
  const client::Client client = patient->WithTimeout(kPatience);
  if (name == "MODEL") {
    const auto listed = client.ListModels().value_or(v1::ListModelsResponse());
    return NamesOf(listed.models(), &v1::ModelInfo::name);
  }
  if (typed.arguments.empty()) return {};
  std::vector<std::string> values;
  if (name == "INPUTS" || name == "method") {
    const auto model = client.GetModel(typed.arguments[0]).value_or(v1::GetModelResponse());
    if (name == "method") return NamesOf(model.methods(), &v1::MethodInfo::name);
    for (const v1::MethodInfo& method : model.methods()) {
      if (!values.empty()) break;
      for (const v1::ValueInfo& input : method.inputs())
        values.push_back(input.name().substr(0, input.name().find(".*")) + "=");
    }
  } else if (name == "N" || name == "A" || name == "B" || option.get_type_name() == "N|LABEL") {
    const auto listed =
        client.ListVersions(typed.arguments[0]).value_or(v1::ListVersionsResponse());
    for (const v1::VersionInfo& version : listed.versions()) {
      values.push_back(absl::StrCat(version.version()));
      values.insert(values.end(), version.labels().begin(), version.labels().end());
    }
  }
  return values;
}

std::vector<std::string> Candidates(const CLI::App& app, const Typed& typed,
                                    std::string_view last) {
  if (typed.awaited != nullptr) return ValuesOf(*typed.awaited, typed);
  if (last.starts_with('-')) return FlagsOf(app, typed);
  if (typed.command == nullptr) return NamesOf(app.get_subcommands({}), &CLI::App::get_name);
  const auto places = typed.command->get_options(&CLI::Option::get_positional);
  if (typed.arguments.size() < places.size())
    return ValuesOf(*places[typed.arguments.size()], typed);
  const bool repeats = !places.empty() && places.back()->get_expected_max() > 1;
  return repeats ? ValuesOf(*places.back(), typed) : std::vector<std::string>();
}

}  // namespace

std::string_view CompletionScript(std::string_view shell) {
  return shell == "bash" ? kBash : shell == "zsh" ? kZsh : kFish;
}

std::vector<std::string> Complete(const CLI::App& app, std::span<const std::string> words) {
  if (words.empty()) return {};
  const std::string& last = words.back();
  std::vector<std::string> found =
      Candidates(app, ReadWords(app, words.first(words.size() - 1)), last);
  std::erase_if(found, [&](const std::string& word) {
    return !word.starts_with(last) || Printable(word) != word ||
           (word == last && last.ends_with('='));
  });
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  return found;
}

}  // namespace torchd::cli
