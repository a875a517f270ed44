#include "core/tensor/errors.h"

#include <algorithm>
#include <new>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "c10/util/Exception.h"

#include "core/base/text.h"

namespace torchd {
namespace {

constexpr size_t kMaxLines = 3;
constexpr size_t kMaxLength = 600;

// Whether `line` is like "RuntimeError: cause" or "package.Class: cause".
bool StartsWithExceptionName(std::string_view line) {
  const size_t colon = line.find(": ");
  return colon != std::string_view::npos && std::ranges::all_of(line.substr(0, colon), [](char c) {
           return absl::ascii_isalnum(c) || c == '.' || c == '_';
         });
}

bool StartsBacktrace(std::string_view line) {
  line = absl::StripAsciiWhitespace(line);
  return line == ":" || line.starts_with("File \"") || line.starts_with("Exception raised from");
}

std::string Cause(std::string_view what) {
  // The interpreter puts the cause after its tracebacks; compile errors put it first.
  // A translated program has no source to point at.
  const size_t traceback = what.rfind("Traceback of TorchScript");
  const bool cause_is_last = traceback != std::string_view::npos;
  const size_t marker = absl::StrContains(what, "<--- HERE") ? what.rfind("<--- HERE") : traceback;
  const std::vector<std::string_view> lines =
      absl::StrSplit(cause_is_last ? what.substr(marker) : what, '\n', absl::SkipWhitespace());
  auto first = lines.begin();
  if (cause_is_last) {
    first = std::min(std::ranges::find_if(lines, StartsWithExceptionName), lines.end() - 1);
  }
  auto last = std::find_if(first, lines.end(), StartsBacktrace);
  if (std::cmp_greater(last - first, kMaxLines)) last = first + kMaxLines;
  const std::string cause = absl::StrJoin(first, last, " ");
  std::string_view bare = absl::StripPrefix(cause, "RuntimeError: ");
  bare = absl::StripPrefix(bare, "builtins.");
  return Printable(absl::StripSuffix(absl::StripAsciiWhitespace(bare), ".").substr(0, kMaxLength));
}

}  // namespace

absl::Status BadInput(std::string_view name, std::string_view problem) {
  return kNamesInput.AddTo(InvalidArgument("input ", Quote(name), " ", problem));
}

absl::Status StatusFromException(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr)
    return ResourceExhausted("out of memory");
  if (dynamic_cast<const BadInputError*>(&error) != nullptr)
    return kNamesInput.AddTo(InvalidArgument(error.what()));
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  const std::string cause =
      Cause(torch_error != nullptr ? torch_error->what_without_backtrace() : error.what());
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ? ResourceExhausted(cause)
                                                                       : InvalidArgument(cause);
}

}  // namespace torchd
