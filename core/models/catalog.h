// The architectures that are built in or registered. Thread-safe.
#pragma once

#include <map>
#include <string>

#include "core/base/status.h"
#include "core/format/byte_source.h"
#include "core/module/eager/architecture.h"
#include "core/module/module.h"

namespace torchd {

// The key under which DescriptionOf lists the folder's settings that torchd does not support.
inline constexpr const char* kUnsupportedKey = "torchd_unsupported";

// The entry of BuiltIn::computation that names the family. Families differ in their inputs'
// meaning.
inline constexpr const char* kFamilyKey = "model_type";

// Throws an error that names the unsupported option, and says how to serve the model anyway.
[[noreturn]] void RefuseOption(const Options& options, const std::string& key);

// Empty if the config names none. May throw.
std::string ArchitectureName(const Options& config);

// Builds the architecture that a config.json names, in eval mode.
absl::StatusOr<LoadedModule> LoadEagerModule(const ByteSource& config, c10::Device device);

struct BuiltInFacts {
  std::map<std::string, std::string> computation;  // empty if the architecture is not built in
  std::map<std::string, Shape> shapes;             // of its tensors
  bool takes_only_text = false;

  bool operator==(const BuiltInFacts&) const = default;
};

// What a config.json describes. Fails as loading would.
absl::StatusOr<BuiltInFacts> FactsOfBuiltIn(std::string_view config);

}  // namespace torchd
