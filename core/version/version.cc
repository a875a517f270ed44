#include "core/version/version.h"

#include "core/base/text.h"

namespace torchd {

std::vector<std::string> Version::Warnings() const {
  std::vector<std::string> warnings = module->warnings();
  for (const std::string& problem : interface.processing()->problems)
    warnings.push_back("its assets cannot be used: " + problem);
  if (is_random) warnings.emplace_back("its answers are random: one request got different ones");
  if (!zeros_result.ok() && !config->declared.inputs.empty()) {
    warnings.push_back("it fails on zeros of the types in config.pbtxt, which may be wrong: " +
                       std::string(zeros_result.message()));
  }
  for (const ValueSpec& output : interface.signatures()[0].outputs) {
    if (!config->declared.outputs.empty() && output.example && output.shape &&
        !FitsShape(output.example->shape, *output.shape))
      warnings.push_back("config.pbtxt makes output " + Quote(output.name) + " " +
                         Describe(output) + ", but it is such as " + Describe(*output.example));
  }
  return warnings;
}

size_t Version::WeightBytes() const {
  Footprint footprint;
  prepared->weights().AddTo(footprint);
  AddTermsTo(footprint);
  return footprint.bytes();
}

void Version::AddTermsTo(Footprint& footprint) const {
  for (const auto& [layer, its_terms] : terms) {
    for (const LowRankTerm& term : its_terms) {
      footprint.Add(term.down.storage());
      footprint.Add(term.up.storage());
    }
  }
}

}  // namespace torchd
