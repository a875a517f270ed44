#include "core/format/file_kind.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace torchd {
namespace {

std::string ReadRange(const ByteSource& source, uint64_t offset, uint64_t size) {
  std::string bytes(size, '\0');
  return source.ReadAt(offset, bytes).ok() ? bytes : "";
}

// A zip's central directory is at its end, and PyTorch writes the identifying entries last.
FileKind GuessZip(const ByteSource& source) {
  const uint64_t size = std::min<uint64_t>(source.size(), kChunkSize);
  std::string tail = ReadRange(source, source.size() - size, size);
  const size_t end = tail.rfind("PK\x05\x06");
  constexpr size_t kSizeField = 12;
  constexpr size_t kZip64Records = 76;  // may lie between the directory and its end record
  if (end == std::string::npos || tail.size() - end < kSizeField + 4) return FileKind::kCutOffZip;
  uint32_t directory_size = 0;
  std::memcpy(&directory_size, &tail[end + kSizeField], sizeof(directory_size));
  tail.erase(0, tail.find("PK\x01\x02", end - std::min(end, directory_size + kZip64Records)));
  if (absl::StrContains(tail, "/archive_format")) return FileKind::kTorchExport;
  if (absl::StrContains(tail, "serialized_exported_program.json")) return FileKind::kOldTorchExport;
  if (absl::StrContains(tail, "/constants.pkl")) return FileKind::kTorchScript;
  if (absl::StrContains(tail, "/model.json") && absl::StrContains(tail, "/code/"))
    return FileKind::kOldTorchScript;
  if (absl::StrContains(tail, "/data.pkl") || absl::StrContains(tail, "/.data/serialization_id")) {
    return FileKind::kTorchSave;
  }
  return FileKind::kOtherZip;
}

}  // namespace

FileKind GuessFileKind(const ByteSource& source) {
  if (source.size() == 0) return FileKind::kEmpty;
  const std::string head = ReadRange(source, 0, std::min<uint64_t>(source.size(), 256));
  // Check safetensors first: its length field can look like any magic number, but ends in zeros.
  if (head.size() > 8 && head.substr(4, 4) == std::string(4, '\0') &&
      absl::StripLeadingAsciiWhitespace(std::string_view(head).substr(8)).starts_with('{')) {
    return FileKind::kSafetensors;
  }
  if (head.starts_with("PK\x03\x04")) return GuessZip(source);
  if (head.size() > 2 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5) {
    const bool has_magic =
        absl::StrContains(head.substr(0, 32), "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20");
    if (absl::StrContains(head.substr(0, 64), "torch.distributed.checkpoint.metadata"))
      return FileKind::kDistributedIndex;
    return has_magic ? FileKind::kOldTorchSave : FileKind::kOtherPickle;
  }
  if (head.starts_with("L119547037146038801333356")) return FileKind::kOldTorchSave;  // protocol 1
  if (head.starts_with(std::string_view("X\n\0\0\0", 5))) return FileKind::kRds;
  for (const char* magic : {"\x1f\x8b\x08", "BZh", "\xfd\x37zXZ"}) {
    if (head.starts_with(magic)) return FileKind::kCompressed;
  }
  if (head.starts_with("version https://git-lfs")) return FileKind::kLfsPointer;
  const auto is_binary = [](char c) { return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c); };
  if (std::ranges::any_of(head, is_binary)) return FileKind::kUnknown;
  const std::string_view text =
      absl::StripLeadingAsciiWhitespace(absl::StripPrefix(head, "\xef\xbb\xbf"));
  if (text.starts_with('<')) return FileKind::kHtml;
  return text.starts_with('{') || text.starts_with('[') ? FileKind::kJson : FileKind::kText;
}

std::string_view Describe(FileKind kind) {
  switch (kind) {
    case FileKind::kEmpty:
      return "empty";
    case FileKind::kSafetensors:
      return "a safetensors checkpoint, which holds weights but no code";
    case FileKind::kTorchScript:
      return "a TorchScript module";
    case FileKind::kTorchSave:
    case FileKind::kOldTorchSave:
      return "a torch.save file (a pickled state dict or model)";
    case FileKind::kOtherPickle:
      return "a Python pickle that torch.save did not write";
    case FileKind::kDistributedIndex:
      return "the index of a torch.distributed.checkpoint folder";
    case FileKind::kRds:
      return "an RDS file";
    case FileKind::kCompressed:
      return "a compressed file";
    case FileKind::kTorchExport:
      return "a torch.export archive";
    case FileKind::kOldTorchExport:
      return "a torch.export archive from before PyTorch 2.8";
    case FileKind::kOldTorchScript:
      return "a TorchScript module from PyTorch 1.2 or earlier, which today's PyTorch cannot load";
    case FileKind::kOtherZip:
      return "a zip archive that PyTorch did not write";
    case FileKind::kCutOffZip:
      return "a zip archive that is truncated or still being written";
    case FileKind::kLfsPointer:
      return "a Git LFS pointer (fetch the real file with `git lfs pull`)";
    case FileKind::kHtml:
      return "an HTML or XML page (perhaps a failed download)";
    case FileKind::kJson:
      return "JSON text";
    case FileKind::kText:
      return "plain text";
    case FileKind::kUnknown:
      break;
  }
  return "of an unknown format";
}

}  // namespace torchd
