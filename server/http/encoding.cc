#include "server/http/encoding.h"

#include <zlib.h>

#include <array>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "re2/re2.h"

#include "core/base/text.h"

namespace torchd {

namespace {

std::string PercentDecoded(std::string_view rest) {
  std::string text;
  for (std::string byte; !rest.empty();) {
    const bool is_escape =
        rest[0] == '%' && rest.size() >= 3 && absl::HexStringToBytes(rest.substr(1, 2), &byte);
    text += is_escape ? byte[0] : rest[0];
    rest.remove_prefix(is_escape ? 3 : 1);
  }
  return text;
}

}  // namespace

std::vector<std::string> SegmentsOf(std::string_view path) {
  std::vector<std::string> segments;
  for (const std::string_view segment : absl::StrSplit(path, '/', absl::SkipEmpty()))
    segments.push_back(PercentDecoded(segment));
  return segments;
}

std::optional<std::string> FormFieldIn(const HttpRequest& request, std::string_view name) {
  std::string_view rest = request.body;
  if (!absl::StartsWithIgnoreCase(request.Header("content-type"),
                                  "application/x-www-form-urlencoded") ||
      !absl::ConsumePrefix(&rest, name) || !absl::ConsumePrefix(&rest, "="))
    return std::nullopt;
  return PercentDecoded(absl::StrReplaceAll(rest.substr(0, rest.find('&')), {{"+", " "}}));
}

absl::StatusOr<std::string_view> FileIn(const HttpRequest& request) {
  static constexpr LazyRE2 kBoundary = {
      R"re((?i)^multipart/form-data.*boundary="?([^";]{1,70}))re"};
  std::string boundary;
  if (!RE2::PartialMatch(request.Header("content-type"), *kBoundary, &boundary))
    return request.body;
  // Each part follows a line with the boundary, and has headers that end at an empty line.
  const std::string_view body = request.body;
  const size_t headers = body.find("\r\n\r\n", body.find("--" + boundary));
  const size_t end = body.find("\r\n--" + boundary, headers);
  if (end == std::string_view::npos || end < headers + 4)
    return InvalidArgument("the form is cut off or malformed");
  if (!body.substr(end + 4 + boundary.size()).starts_with("--"))
    return InvalidArgument("the form has several parts; send one file or one text");
  return body.substr(headers + 4, end - headers - 4);
}

absl::Status Decompress(HttpRequest& request, uint64_t max_bytes) {
  const std::string encoding = absl::AsciiStrToLower(request.Header("content-encoding"));
  if (encoding.empty() || encoding == "identity") return absl::OkStatus();
  if (encoding != "gzip" && encoding != "deflate")
    return Unimplemented("the Content-Encoding ", Quote(encoding), " is neither gzip nor deflate");
  constexpr int kEitherHeader = 32;
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + kEitherHeader) != Z_OK)
    return ResourceExhausted("out of memory");
  const absl::Cleanup end = [&] { inflateEnd(&stream); };
  stream.next_in = reinterpret_cast<Bytef*>(request.body.data());
  stream.avail_in = request.body.size();

  std::string plain;
  std::array<char, size_t{64} << 10U> buffer{};
  int result = Z_OK;
  while (result == Z_OK) {
    stream.next_out = reinterpret_cast<Bytef*>(buffer.data());
    stream.avail_out = buffer.size();
    result = inflate(&stream, Z_NO_FLUSH);
    plain.append(buffer.data(), buffer.size() - stream.avail_out);
    if (plain.size() > max_bytes) {
      return InvalidArgument("the request unpacks to more than ", HumanBytes(max_bytes),
                             "; torchd's --max-message-size raises that");
    }
  }
  if (result != Z_STREAM_END || stream.avail_in != 0)
    return InvalidArgument("the body is not one whole ", encoding, " stream");
  request.body = std::move(plain);
  return absl::OkStatus();
}

}  // namespace torchd
