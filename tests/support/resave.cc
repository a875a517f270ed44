// resave IN OUT: LoadTree, then SaveTree. It lets Python check both.
#include <exception>
#include <iostream>

#include "core/checkpoint/tree.h"

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  try {
    const absl::StatusOr<torchd::LoadedTree> loaded = torchd::LoadTree(argv[1]);
    const absl::Status status =
        loaded.ok() ? torchd::SaveTree(loaded->tree, argv[2], loaded->metadata) : loaded.status();
    std::cerr << status.message();
    return status.ok() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what();
    return 3;
  }
}
