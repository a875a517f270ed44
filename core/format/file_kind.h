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
  kOldTorchScript,
  kTorchSave,
  kOldTorchSave,
  kDistributedIndex,
  kOtherPickle,
  kRds,
  kCompressed,
  kTorchExport,
  kOldTorchExport,
  kOtherZip,
  kCutOffZip,
  kLfsPointer,
  kHtml,
  kJson,
  kText,
};

// For messages that tell users how to save a module.
inline constexpr std::string_view kHowToExport =
    "torch.export.save(torch.export.export(model.eval(), example), \"model.pt2\")";

// A guess from the first and last bytes; it does not validate.
FileKind GuessFileKind(const ByteSource& source);

// Completes "the file is ...": for example, "a TorchScript module".
std::string_view Describe(FileKind kind);

}  // namespace torchd
