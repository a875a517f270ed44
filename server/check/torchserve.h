// Says what torchd can serve from a TorchServe archive, and how.
#pragma once

#include <filesystem>
#include <ostream>

namespace torchd {

// A .mar or .tar.gz file, or a folder that holds one's contents.
bool IsTorchServeArchive(const std::filesystem::path& path);

// Returns whether its files, once they are in a model folder, are served without any Python.
bool CheckTorchServeArchive(const std::filesystem::path& path, std::ostream& out);

}  // namespace torchd
