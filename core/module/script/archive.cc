#include "core/module/script/archive.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "caffe2/serialize/inline_container.h"
#include "torch/csrc/jit/api/compilation_unit.h"
#include "torch/csrc/jit/api/function_impl.h"
#include "torch/csrc/jit/serialization/import.h"
#include "torch/csrc/jit/serialization/import_read.h"

#include "core/base/text.h"
#include "core/format/file_kind.h"
#include "core/module/graph/nodes.h"
#include "core/module/libraries.h"
#include "core/module/read_adapter.h"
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

using SubmoduleKey = std::pair<const jit::Value*, std::string>;

bool ReplacesASubmodule(const jit::Node* node) {
  if (node->hasAttribute(c10::attr::Subgraph))
    return std::ranges::any_of(NodesIn(node->g(c10::attr::Subgraph)->block()), ReplacesASubmodule);
  return node->kind() == c10::prim::SetAttr && node->input(1)->type()->is_module();
}

void MergeReadsIn(jit::Block* block, absl::flat_hash_map<SubmoduleKey, jit::Value*>& visible) {
  std::vector<SubmoduleKey> own;
  for (auto next = block->nodes().begin(); next != block->nodes().end();) {
    jit::Node* const node = *next++;
    for (jit::Block* inner : node->blocks()) MergeReadsIn(inner, visible);
    if (node->kind() != c10::prim::GetAttr || !node->output()->type()->is_module()) continue;
    const auto [first, is_new] =
        visible.try_emplace({node->input(), node->s(c10::attr::name)}, node->output());
    if (is_new) {
      own.push_back(first->first);
    } else {
      node->output()->replaceAllUsesWith(first->second);
      node->destroy();
    }
  }
  for (const SubmoduleKey& key : own) visible.erase(key);
}

// Makes each method read each submodule once. Saved code reads a ModuleList anew for every member,
// and LibTorch's alias analysis visits all members at every read, which takes quadratic time.
// REQUIRES: no method has run or been inlined.
void MergeSubmoduleReads(const c10::ivalue::Object& module) {
  std::vector<jit::Block*> bodies;
  for (jit::Function* function : module.type()->compilation_unit()->get_functions()) {
    if (!function->isGraphFunction()) continue;
    bodies.push_back(jit::toGraphFunction(*function).graph()->block());
    if (std::ranges::any_of(NodesIn(bodies.back()), ReplacesASubmodule)) return;
  }
  absl::flat_hash_map<SubmoduleKey, jit::Value*> visible;
  for (jit::Block* body : bodies) MergeReadsIn(body, visible);
}

absl::Status Explain(const absl::Status& failure, const ByteSource& file) {
  const FileKind kind = GuessFileKind(file);
  if (kind == FileKind::kTorchScript)
    return RewordIfLibraryIsMissing(Annotate(failure, "LibTorch cannot load the module"));
  return InvalidArgument("the file is ", Describe(kind), ", not a TorchScript module; ",
                         kind == FileKind::kTorchExport
                             ? "its name must end in .pt2"
                             : absl::StrCat("export the model instead: ", kHowToExport));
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
