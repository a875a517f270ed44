#include "core/module/script/archive.h"

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "caffe2/serialize/inline_container.h"
#include "caffe2/serialize/read_adapter_interface.h"
#include "torch/csrc/jit/ir/alias_analysis.h"
#include "torch/csrc/jit/passes/inliner.h"
#include "torch/csrc/jit/serialization/import.h"
#include "torch/csrc/jit/serialization/import_read.h"

#include "core/format/file_kind.h"
#include "core/format/text.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

class ReadAdapter final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit ReadAdapter(const ByteSource& source) : source_(source) {}

  size_t size() const override { return source_.size(); }

  size_t read(uint64_t offset, void* buffer, size_t count, const char* /*what*/) const override {
    count = std::min<uint64_t>(count, size() - std::min<uint64_t>(offset, size()));
    return source_.ReadAt(offset, {static_cast<char*>(buffer), count}).ok() ? count : 0;
  }

 private:
  const ByteSource& source_;
};

void FindTensorConstants(jit::Block* block, std::vector<jit::Value*>& constants) {
  for (jit::Node* node : block->nodes()) {
    if (node->kind() == c10::prim::Constant && node->hasAttribute(c10::attr::value) &&
        node->kindOf(c10::attr::value) == jit::AttributeKind::t) {
      constants.push_back(node->output());
    }
    for (jit::Block* inner : node->blocks()) FindTensorConstants(inner, constants);
  }
}

bool CallsAutograd(jit::Block* block) {
  for (jit::Node* node : block->nodes()) {
    const std::string_view kind = node->kind().toQualString();
    if (kind == "aten::grad" || kind == "aten::backward" ||
        std::ranges::any_of(node->blocks(), CallsAutograd))
      return true;
  }
  return false;
}

// Tracing turns a tensor attribute that is no buffer into a constant of the code, which all
// replicas share. If the method writes to one, make each run start with a copy.
void CopyWrittenConstants(const std::shared_ptr<jit::Graph>& graph,
                          const std::shared_ptr<jit::Graph>& inlined) {
  std::vector<jit::Value*> constants;
  FindTensorConstants(inlined->block(), constants);
  if (constants.empty()) return;

  const auto tensor_of = [](jit::Value* constant) { return constant->node()->t(c10::attr::value); };
  std::vector<at::Tensor> written;
  const jit::AliasDb aliases(inlined);
  for (jit::Value* constant : constants) {
    if (aliases.hasWriters(constant)) written.push_back(tensor_of(constant));
  }
  if (written.empty()) return;

  jit::Inline(*graph);
  for (const at::Tensor& tensor : written) {
    constants.clear();
    FindTensorConstants(graph->block(), constants);
    const jit::WithInsertPoint at_start(graph->nodes().front());
    jit::Value* copy = graph->insert(c10::aten::clone, {graph->insertConstant(tensor)});
    for (jit::Value* constant : constants) {
      if (tensor_of(constant).is_same(tensor)) constant->replaceAllUsesWith(copy);
    }
  }
}

std::vector<c10::IValue> ReadTracedInputs(const ByteSource& file) {
  std::vector<c10::IValue> inputs;
  // They only improve error messages and warm-up, so a module serves without them.
  CatchErrors([&] {
    caffe2::serialize::PyTorchStreamReader reader(std::make_shared<ReadAdapter>(file));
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
  if (kind == FileKind::kTorchScript) return Annotate(failure, "LibTorch cannot load the module");
  return absl::InvalidArgumentError(
      absl::StrCat("the file is ", Describe(kind), ", not a TorchScript module; ",
                   "torch.jit.trace(model.eval(), example).save(path) writes one"));
}

}  // namespace

absl::StatusOr<ScriptArchive> ReadScriptArchive(const ByteSource& file) {
  absl::StatusOr<ScriptArchive> archive = CatchErrors([&]() -> absl::StatusOr<ScriptArchive> {
    jit::Module module = jit::load(std::make_shared<ReadAdapter>(file), at::kCPU);
    for (jit::Module part : module.modules()) {
      // Freezing removes the attribute.
      if (part.hasattr("training")) part.setattr("training", false);
    }
    ScriptArchive read{.root = module._ivalue(), .traced_inputs = ReadTracedInputs(file)};
    for (const jit::Method& method : module.get_methods()) {
      const std::shared_ptr<jit::Graph> inlined = method.graph()->copy();
      jit::Inline(*inlined);
      if (CallsAutograd(inlined->block())) read.differentiating_methods.push_back(method.name());
      CopyWrittenConstants(method.graph(), inlined);
    }
    return read;
  });
  if (!archive.ok()) return Explain(archive.status(), file);
  return archive;
}

}  // namespace torchd
