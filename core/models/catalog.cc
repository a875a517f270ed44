#include "core/models/catalog.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/base/text.h"
#include "core/models/resnet.h"
#include "core/models/transformer/transformer.h"
#include "core/models/transformers_resnet.h"
#include "core/module/eager/fused.h"
#include "core/module/eager/hollow.h"
#include "core/module/eager/registered.h"
#include "core/module/eager/served_eager.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

constexpr std::string_view kExportInstead =
    "export the model instead, with `torchd-export MODEL_FOLDER NEW_FOLDER`";

// May throw.
absl::StatusOr<const Architecture*> FindArchitecture(const Options& config) {
  if (config.Has(kUnsupportedKey)) {
    return InvalidArgument(
        "the folder has ",
        Printable(absl::StrJoin(config.Get<std::vector<std::string>>(kUnsupportedKey), " and ")),
        "; that is not built in, so ", kExportInstead);
  }
  const std::string name = ArchitectureName(config);
  if (name.empty()) return InvalidArgument(R"(it names no "architecture")");
  if (const Architecture* registered = FindRegisteredArchitecture(name)) return registered;
  if (const Architecture* transformer = FindTransformer(config)) return transformer;
  if (const Architecture* resnet = FindTransformersResNet(name)) return resnet;
  if (const Architecture* resnet = FindResNet(name)) return resnet;
  const std::vector<std::string> names = RegisteredArchitectureNames();
  return InvalidArgument("the architecture ", Quote(name), " is unknown", DidYouMean(name, names),
                         names.empty() ? "" : ", and --library has added " + QuoteList(names), "; ",
                         kExportInstead);
}

}  // namespace

void RefuseOption(const Options& options, const std::string& key) {
  options.Refuse(key, absl::StrCat("that is not built in, so ", kExportInstead));
}

std::string ArchitectureName(const Options& config) {
  // timm uses "architecture". transformers uses "architectures", or "model_type" in old configs.
  if (config.Has("architecture")) return config.Get<std::string>("architecture");
  const auto names = config.Get<std::vector<std::string>>("architectures", {});
  if (!names.empty()) return names[0];
  return config.Get<std::string>("model_type", "");
}

absl::StatusOr<LoadedModule> LoadEagerModule(const ByteSource& config, c10::Device device) {
  ABSL_ASSIGN_OR_RETURN(const std::string json, ReadAll(config));
  ABSL_ASSIGN_OR_RETURN(const Options options, Options::Parse(json));
  return CatchErrors([&]() -> absl::StatusOr<LoadedModule> {
    ABSL_ASSIGN_OR_RETURN(const Architecture* architecture, FindArchitecture(options));
    return BuildEagerModule(*architecture, ArchitectureName(options), options, device);
  });
}

absl::StatusOr<BuiltInFacts> FactsOfBuiltIn(std::string_view config) {
  ABSL_ASSIGN_OR_RETURN(const Options options, Options::Parse(config));
  return CatchErrors([&]() -> absl::StatusOr<BuiltInFacts> {
    ABSL_ASSIGN_OR_RETURN(const Architecture* architecture, FindArchitecture(options));
    const std::shared_ptr<torch::nn::Module> module =
        BuildHollow([&] { return architecture->build(options); });
    const auto* const built_in = dynamic_cast<const BuiltIn*>(module.get());
    if (built_in == nullptr) return BuiltInFacts();
    BuiltInFacts facts{built_in->computation};
    facts.takes_only_text =
        built_in->padding.is_free &&
        FindSpec(architecture->describe(*module).inputs, "pixel_values") == nullptr;
    for (const auto& parameter : module->named_parameters())
      facts.shapes[parameter.key()] = parameter.value().sizes().vec();
    return facts;
  });
}

}  // namespace torchd
