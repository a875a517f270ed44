#include "core/module/libraries.h"

#include <dlfcn.h>

#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "re2/re2.h"

#include "core/base/text.h"
#include "core/module/eager/registered.h"

namespace torchd {

absl::Status LoadLibrary(const std::filesystem::path& path) {
  std::error_code ignored;
  // A bare name would be searched for along the library path.
  const std::filesystem::path file = std::filesystem::absolute(path, ignored);
  const std::string context = absl::StrCat("cannot load the library ", Quote(path.native()));
  if (dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL) != nullptr)
    return Annotate(CheckArchitecturesAreDistinct(), context);
  // dlopen reports its cause only as text, which chooses nothing but the wording here.
  const std::string_view cause = absl::StripPrefix(dlerror(), file.native() + ": ");
  return InvalidArgument(context, ": ", Printable(cause),
                         absl::StrContains(cause, "undefined symbol")
                             ? "; build it against this torchd's headers and LibTorch"
                             : "");
}

absl::Status RewordIfLibraryIsMissing(const absl::Status& failure) {
  const auto needs = [&](std::string_view what, std::string_view name) {
    return Reword(failure, absl::StrCat("the module needs the ", what, " ", Quote(name),
                                        ", which is not registered; start torchd with --library "
                                        "and the library that defines it"));
  };
  std::string name;
  if (RE2::PartialMatch(failure.message(),
                        R"((?:Unknown builtin op:|Could not find schema for) (\w+::\w+))", &name))
    return needs("operator", name);
  if (RE2::PartialMatch(failure.message(), R"(torch\.classes\.(\w+\.\w+))", &name))
    return needs("C++ class", name);
  return failure;
}

}  // namespace torchd
