#include "core/module/script/archive.h"

#include <memory>

#include "caffe2/serialize/inline_container.h"
#include "torch/csrc/jit/serialization/import.h"
#include "torch/csrc/jit/serialization/import_read.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/format/file_kind.h"
#include "core/module/libraries.h"
#include "core/module/read_adapter.h"
#include "core/module/script/submodule_reads.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

namespace jit = torch::jit;
using caffe2::serialize::PyTorchStreamReader;

std::vector<c10::IValue> ReadTracedInputs(PyTorchStreamReader& reader) {
  std::vector<c10::IValue> inputs;
  // They only improve error messages and warm-up, so a module serves without them.
  CatchErrors([&] {
    if (reader.hasRecord("traced_inputs.pkl")) {
      const c10::IValue methods = jit::readArchiveAndTensors("traced_inputs", "", "", std::nullopt,
                                                             std::nullopt, at::kMeta, reader);
      inputs = methods.toGenericDict().at("forward").toList().vec();
    }
    return absl::OkStatus();
  }).IgnoreError();
  return inputs;
}

absl::Status Explain(const absl::Status& failure, const ByteSource& file) {
  const FileKind kind = GuessFileKind(file);
  if (kind == FileKind::kTorchScript)
    return RewordIfLibraryIsMissing(Annotate(failure, "LibTorch cannot load the module"));
  return InvalidArgument("the file is ", Describe(kind), ", not a TorchScript module; ",
                         kind == FileKind::kTorchExport
                             ? "its name must end in .pt2"
                             : "torch.jit.trace(model.eval(), example).save(path) writes one");
}

}  // namespace

absl::StatusOr<ScriptArchive> ReadScriptArchive(const ByteSource& file, c10::Device device) {
  absl::StatusOr<ScriptArchive> archive = CatchErrors([&]() -> absl::StatusOr<ScriptArchive> {
    ABSL_RETURN_IF_ERROR(CheckExpansion(file));
    const auto adapter = std::make_shared<ReadAdapter>(file);
    PyTorchStreamReader reader(adapter);
    ScriptArchive read{.traced_inputs = ReadTracedInputs(reader)};
    for (const std::string& name : reader.getAllRecords()) {
      constexpr std::string_view kFolder = "extra/";
      if (name.starts_with(kFolder)) read.extra_files[name.substr(kFolder.size())] = "";
    }
    read.root = jit::load(adapter, device, read.extra_files)._ivalue();
    MergeSubmoduleReads(*read.root);
    return read;
  });
  if (!archive.ok()) return Explain(archive.status(), file);
  return archive;
}

}  // namespace torchd
