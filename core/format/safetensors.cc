#include "core/format/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "simdjson.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/format/file_kind.h"

namespace torchd {
namespace {

static_assert(std::endian::native == std::endian::little);

namespace dom = simdjson::dom;

constexpr uint64_t kLengthSize = 8;
constexpr uint64_t kMaxHeaderSize = 100'000'000;
constexpr std::string_view kMetadataKey = "__metadata__";

absl::StatusOr<dom::object> UniqueObject(dom::element element) {
  dom::object object;
  if (element.get(object) != simdjson::SUCCESS) return InvalidArgument("expected a JSON object");
  absl::flat_hash_set<std::string_view> keys;
  for (const dom::key_value_pair field : object) {
    if (!keys.insert(field.key).second)
      return InvalidArgument("the key ", Quote(field.key), " is repeated");
  }
  return object;
}

absl::StatusOr<Metadata> ParseMetadata(dom::element element) {
  Metadata metadata;
  if (element.is_null()) return metadata;
  ABSL_ASSIGN_OR_RETURN(const dom::object object, UniqueObject(element));
  for (const dom::key_value_pair field : object) {
    std::string_view value;
    if (field.value.get(value) != simdjson::SUCCESS) {
      return InvalidArgument("the value of ", Quote(field.key), " is not a string");
    }
    metadata.emplace(field.key, value);
  }
  return metadata;
}

absl::StatusOr<std::vector<int64_t>> ParseCounts(dom::object entry, std::string_view key) {
  dom::array array;
  if (entry[key].get(array) != simdjson::SUCCESS)
    return InvalidArgument("it has no list '", key, "'");
  std::vector<int64_t> counts;
  for (const dom::element element : array) {
    if (element.get(counts.emplace_back()) != simdjson::SUCCESS || counts.back() < 0) {
      return InvalidArgument("'", key, "' must hold whole numbers from 0 to 2^63");
    }
  }
  return counts;
}

absl::StatusOr<SafetensorsEntry> ParseEntry(dom::key_value_pair field, uint64_t data_start) {
  ABSL_ASSIGN_OR_RETURN(const dom::object object, UniqueObject(field.value));
  std::string_view dtype_name;
  if (object["dtype"].get(dtype_name) != simdjson::SUCCESS)
    return InvalidArgument("it has no 'dtype'");
  const std::optional<DType> dtype = DTypeFromName(dtype_name);
  if (!dtype || !IsInSafetensors(*dtype))
    return InvalidArgument("its dtype ", Quote(dtype_name), " is unknown");

  SafetensorsEntry entry{.name = std::string(field.key), .type = {.dtype = *dtype}};
  ABSL_ASSIGN_OR_RETURN(entry.type.shape, ParseCounts(object, "shape"));
  ABSL_ASSIGN_OR_RETURN(entry.size, ByteSize(*dtype, entry.type.shape));
  ABSL_ASSIGN_OR_RETURN(const auto range, ParseCounts(object, "data_offsets"));
  if (range.size() != 2) return InvalidArgument("'data_offsets' must hold two numbers");
  if (std::cmp_not_equal(range[1] - range[0], entry.size)) {
    return InvalidArgument(Describe(entry.type), " needs ", entry.size,
                           " bytes, but its offsets span ", range[1] - range[0]);
  }
  entry.offset = data_start + range[0];
  return entry;
}

absl::Status CheckTiling(const std::vector<SafetensorsEntry>& entries, uint64_t data_start,
                         uint64_t file_size) {
  uint64_t end = data_start;
  for (const SafetensorsEntry& entry : entries) {
    if (entry.offset != end) {
      return InvalidArgument(
          "tensor ", Quote(entry.name),
          entry.offset < end ? " overlaps another" : " follows a hole in the data");
    }
    end += entry.size;
    if (end > file_size) {
      return InvalidArgument("the file is truncated: it has ", file_size, " bytes, but tensor ",
                             Quote(entry.name), " (", Describe(entry.type), ") ends at byte ", end);
    }
  }
  if (end < file_size)
    return InvalidArgument(file_size - end, " stray bytes follow the last tensor");
  return absl::OkStatus();
}

absl::StatusOr<SafetensorsHeader> ReadHeader(const ByteSource& source) {
  if (source.size() < kLengthSize) {
    return InvalidArgument("the file is truncated: it has only ", source.size(), " bytes");
  }
  std::array<char, kLengthSize> length{};
  ABSL_RETURN_IF_ERROR(source.ReadAt(0, length));
  const auto header_size = std::bit_cast<uint64_t>(length);
  if (header_size == 0 || header_size > kMaxHeaderSize) {
    return InvalidArgument("not a safetensors file: it starts with a header length of ",
                           header_size);
  }
  const uint64_t data_start = kLengthSize + header_size;
  if (data_start > source.size()) {
    return InvalidArgument("the file is truncated: it has ", source.size(),
                           " bytes, but its header ends at byte ", data_start);
  }
  simdjson::padded_string text(header_size);
  ABSL_RETURN_IF_ERROR(source.ReadAt(kLengthSize, {text.data(), text.size()}));
  dom::parser parser;
  dom::element root;
  if (const auto error = parser.parse(text).get(root); error != simdjson::SUCCESS) {
    return InvalidArgument("the header is not valid JSON: ", simdjson::error_message(error));
  }
  const absl::StatusOr<dom::object> object = UniqueObject(root);
  if (!object.ok()) return Annotate(object.status(), "header");

  SafetensorsHeader header;
  for (const dom::key_value_pair field : *object) {
    if (field.key == kMetadataKey) {
      absl::StatusOr<Metadata> metadata = ParseMetadata(field.value);
      if (!metadata.ok()) return Annotate(metadata.status(), kMetadataKey);
      header.metadata = *std::move(metadata);
    } else {
      absl::StatusOr<SafetensorsEntry> entry = ParseEntry(field, data_start);
      if (!entry.ok()) return Annotate(entry.status(), absl::StrCat("tensor ", Quote(field.key)));
      header.entries.push_back(*std::move(entry));
    }
  }
  std::ranges::stable_sort(header.entries, {}, [](const SafetensorsEntry& entry) {
    return std::pair(entry.offset, entry.size);
  });
  ABSL_RETURN_IF_ERROR(CheckTiling(header.entries, data_start, source.size()));
  return header;
}

// simdjson escapes exactly the characters that the safetensors library does.
std::string JsonString(std::string_view text) {
  simdjson::builder::string_builder json;
  json.escape_and_append_with_quotes(text);
  return json;
}

}  // namespace

absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(const ByteSource& source) {
  absl::StatusOr<SafetensorsHeader> header = ReadHeader(source);
  if (!absl::IsInvalidArgument(header.status())) return header;
  const FileKind kind = GuessFileKind(source);
  if (kind == FileKind::kUnknown || kind == FileKind::kSafetensors) return header;
  if (kind == FileKind::kEmpty || kind == FileKind::kCutOffZip)
    return InvalidArgument("the file is ", Describe(kind),
                           "; wait until it is whole, or copy it again");
  return InvalidArgument("the file is ", Describe(kind), ", not a checkpoint; ",
                         "safetensors.torch.save_model(model, path) writes one");
}

absl::StatusOr<std::string> LayOutSafetensors(SafetensorsHeader& header, bool keep_order) {
  if (!keep_order) {
    std::ranges::sort(header.entries, [](const SafetensorsEntry& a, const SafetensorsEntry& b) {
      return std::tie(b.type.dtype, a.name) < std::tie(a.type.dtype, b.name);
    });
  }
  std::string json = "{";
  const auto add_key = [&](std::string_view key) {
    absl::StrAppend(&json, json.back() == '{' ? "" : ",", JsonString(key), ":");
  };
  if (!header.metadata.empty()) {
    add_key(kMetadataKey);
    json += '{';
    for (const auto& [key, value] : header.metadata) {
      add_key(key);
      json += JsonString(value);
    }
    json += '}';
  }
  uint64_t end = 0;
  for (const SafetensorsEntry& entry : header.entries) {
    if (entry.name == kMetadataKey)
      return InvalidArgument("a tensor cannot be named ", kMetadataKey);
    ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(entry.type.dtype, entry.type.shape));
    const uint64_t start = std::exchange(end, end + size);
    add_key(entry.name);
    absl::StrAppendFormat(&json, R"({"dtype":"%s","shape":%s,"data_offsets":[%d,%d]})",
                          Name(entry.type.dtype), Describe(entry.type.shape), start, end);
  }
  json += '}';
  if (!IsUtf8(json)) return InvalidArgument("names and metadata must be valid UTF-8");
  json.resize((json.size() + 7) / 8 * 8, ' ');
  const auto length = std::bit_cast<std::array<char, kLengthSize>>(uint64_t{json.size()});
  return std::string(length.begin(), length.end()) + json;
}

}  // namespace torchd
