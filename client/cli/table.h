#pragma once

#include <string>
#include <vector>

namespace torchd::cli {

using Row = std::vector<std::string>;

// Aligned columns. Cells are made printable, so users' text cannot drive the terminal.
std::string FormatTable(std::vector<Row> rows);

}  // namespace torchd::cli
