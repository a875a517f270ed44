#include "core/module/eager/registered.h"

#include <map>
#include <ranges>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"

#include "core/base/text.h"

namespace torchd {
namespace {

struct Catalog {
  absl::Mutex mutex;
  std::map<std::string, Architecture> registered ABSL_GUARDED_BY(mutex);
  std::vector<std::string> repeated ABSL_GUARDED_BY(mutex);
};

Catalog& TheCatalog() {
  static absl::NoDestructor<Catalog> catalog;
  return *catalog;
}

}  // namespace

bool RegisterArchitecture(const std::string& name, Architecture architecture) {
  Catalog& catalog = TheCatalog();
  const absl::MutexLock lock(catalog.mutex);
  if (catalog.registered.contains(name)) {
    catalog.repeated.push_back(name);
  } else {
    catalog.registered[name] = std::move(architecture);
  }
  return true;
}

const Architecture* FindRegisteredArchitecture(const std::string& name) {
  Catalog& catalog = TheCatalog();
  const absl::MutexLock lock(catalog.mutex);
  const auto found = catalog.registered.find(name);
  return found != catalog.registered.end() ? &found->second : nullptr;
}

std::vector<std::string> RegisteredArchitectureNames() {
  Catalog& catalog = TheCatalog();
  const absl::MutexLock lock(catalog.mutex);
  return NamesOf(std::views::keys(catalog.registered));
}

absl::Status CheckArchitecturesAreDistinct() {
  Catalog& catalog = TheCatalog();
  const absl::MutexLock lock(catalog.mutex);
  if (catalog.repeated.empty()) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrCat("another library has registered ",
                                               QuoteList(std::exchange(catalog.repeated, {}))));
}

}  // namespace torchd
