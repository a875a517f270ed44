// Recognises the files that people mistake for a module or a checkpoint.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/format/byte_source.h"

namespace torchd {

enum class FileKind : uint8_t {
  kUnknown,
  kEmpty,
  kSafetensors,
  kTorchScript,
  kTorchSave,
  kOldTorchSave,
  kOtherPickle,
  kRds,
  kCompressed,
  kTorchExport,
  kOtherZip,
  kCutOffZip,
  kLfsPointer,
  kHtml,
  kJson,
  kText,
};

// A guess from the first and last bytes; it does not validate.
FileKind GuessFileKind(const ByteSource& source);

// Completes "the file is ...": for example, "a TorchScript module".
std::string_view Describe(FileKind kind);

}  // namespace torchd
