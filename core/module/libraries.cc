#include "core/module/libraries.h"

#include <dlfcn.h>

#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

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
  std::string_view cause = dlerror();
  if (cause.starts_with(file.native() + ": ")) cause.remove_prefix(file.native().size() + 2);
  return absl::InvalidArgumentError(
      absl::StrCat(context, ": ", Printable(cause),
                   absl::StrContains(cause, "undefined symbol")
                       ? "; build it against this torchd's headers and LibTorch"
                       : ""));
}

absl::Status MissingFromLibraries(std::string_view what, std::string_view name) {
  return absl::InvalidArgumentError(absl::StrCat(
      "the module needs the ", what, " ", Quote(name),
      ", which is not registered; start torchd with --library and the library that defines it"));
}

}  // namespace torchd
