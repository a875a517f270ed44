// The architectures that are built in or registered. Thread-safe.
#pragma once

#include <string>

#include "absl/status/statusor.h"

#include "core/module/eager/architecture.h"

namespace torchd {

// The key under which a config.json lists, in words, what else in its folder is not built in.
inline constexpr const char* kUnsupportedKey = "torchd_unsupported";

// Throws, for an option that a built-in architecture lacks, with how to serve the model anyway.
[[noreturn]] void RefuseOption(const Options& options, const std::string& key);

// Empty if the config names none. May throw.
std::string ArchitectureName(const Options& config);

// The one that a config.json names. It lives for good. May throw.
absl::StatusOr<const Architecture*> FindArchitecture(const Options& config);

// Fails if a name was registered twice.
absl::Status CheckArchitecturesAreDistinct();

}  // namespace torchd
