#include "client/cli/words.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

#include "core/base/text.h"
#include "core/format/dtype.h"

namespace torchd::cli {
namespace {

size_t Characters(const std::string& text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xc0U) != 0x80; });
}

}  // namespace

std::string Word(std::string_view enum_name) {
  return absl::AsciiStrToLower(enum_name.substr(enum_name.rfind('_') + 1));
}

std::string Shortened(std::string text, size_t size) {
  if (text.size() <= size) return text;
  while (size > 0 && (static_cast<unsigned char>(text[size]) & 0xc0U) == 0x80) --size;
  return text.substr(0, size) + "...";
}

std::string NameOf(v1::DType dtype) {
  return std::string(v1::DType_Name(dtype).substr(std::string_view("DTYPE_").size()));
}

std::string TypeOf(const v1::TensorType& type) {
  return NameOf(type.dtype()) + Describe(type.shape());
}

std::string LocalTime(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", absl::FromUnixSeconds(time.seconds()),
                          absl::LocalTimeZone());
}

std::string Counted(int64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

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
