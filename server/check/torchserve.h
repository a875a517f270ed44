// Says what torchd can serve from a TorchServe archive, and how.
#pragma once

#include <filesystem>
#include <ostream>

namespace torchd {

// True for a .mar or .tar.gz file, or a folder that holds an unpacked archive.
bool IsTorchServeArchive(const std::filesystem::path& path);

// Prints a report, and returns whether torchd can serve the archive's model without Python.
bool CheckTorchServeArchive(const std::filesystem::path& path, std::ostream& out);

}  // namespace torchd
