#include "core/module/eager/catalog.h"

#include <map>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"

#include "core/format/text.h"
#include "core/module/eager/bert.h"
#include "core/module/eager/resnet.h"

namespace torchd {
namespace {

constexpr std::string_view kExportInstead =
    "export the model instead, with torch.jit.trace(model.eval(), example).save(\"model.pt\") or "
    "as an AOTInductor model.pt2";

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

void RefuseOption(const Options& options, const std::string& key) {
  options.Refuse(key, absl::StrCat("that is not built in, so ", kExportInstead));
}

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

absl::StatusOr<const Architecture*> FindArchitecture(const Options& config) {
  if (config.Has(kUnsupportedKey)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the folder has ",
        Printable(absl::StrJoin(config.Get<std::vector<std::string>>(kUnsupportedKey), " and ")),
        "; that is not built in, so ", kExportInstead));
  }
  const std::string name = ArchitectureName(config);
  if (name.empty()) return absl::InvalidArgumentError(R"(it names no "architecture")");
  std::vector<std::string> names;
  {
    Catalog& catalog = TheCatalog();
    const absl::MutexLock lock(catalog.mutex);
    for (const auto& [known, architecture] : catalog.registered) {
      if (known == name) return &architecture;
      names.push_back(known);
    }
  }
  if (IsBert(name)) return &BertArchitecture();
  if (IsResNet(name)) return &ResNetArchitecture();
  return absl::InvalidArgumentError(
      absl::StrCat("the architecture ", Quote(name), " is unknown", DidYouMean(name, names),
                   "; BERT and timm's ResNets are built in, and --library has added ",
                   QuoteList(names), "; ", kExportInstead));
}

absl::Status CheckArchitecturesAreDistinct() {
  Catalog& catalog = TheCatalog();
  const absl::MutexLock lock(catalog.mutex);
  if (catalog.repeated.empty()) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrCat("another library has registered ",
                                               QuoteList(std::exchange(catalog.repeated, {}))));
}

std::string ArchitectureName(const Options& config) {
  // timm's key, then transformers', then what its oldest configs have.
  if (config.Has("architecture")) return config.Get<std::string>("architecture");
  const auto names = config.Get<std::vector<std::string>>("architectures", {});
  if (!names.empty()) return names[0];
  std::string type = config.Get<std::string>("model_type", "");
  return type == "bert" ? "BertModel" : type;
}

}  // namespace torchd
