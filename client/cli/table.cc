#include "client/cli/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"

#include "core/base/text.h"

namespace torchd::cli {
namespace {

size_t Characters(const std::string& text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xc0U) != 0x80; });
}

}  // namespace

std::string FormatTable(std::vector<Row> rows) {
  std::vector<size_t> widths;
  for (Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(row[i]);
      // A row's last cell does not widen its column.
      if (i + 1 < row.size()) widths[i] = std::max(widths[i], Characters(row[i]));
    }
  }
  std::string table;
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += row[i];
      if (i + 1 < row.size()) line.append(widths[i] - Characters(row[i]) + 2, ' ');
    }
    table.append(absl::StripTrailingAsciiWhitespace(line)).append("\n");
  }
  return table;
}

}  // namespace torchd::cli
