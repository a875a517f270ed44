// Shell completion. The scripts only ask torchctl, so they never fall behind its commands.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}  // namespace CLI

namespace torchd::cli {

// The first argument of the call that the scripts make.
inline constexpr std::string_view kCompleteCommand = "__complete";

// REQUIRES: `shell` is "bash", "zsh" or "fish".
std::string_view CompletionScript(std::string_view shell);

// The completions of the last of `words`. If there are none, the shell offers file names.
std::vector<std::string> Complete(const CLI::App& app, std::span<const std::string> words);

}  // namespace torchd::cli
