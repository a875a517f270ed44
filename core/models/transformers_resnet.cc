#include "core/models/transformers_resnet.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"

#include "core/kernels/operators.h"
#include "core/models/catalog.h"
#include "core/models/parts.h"
#include "core/models/settings.h"
#include "core/module/eager/register.h"

namespace torchd {
namespace {

constexpr std::string_view kResNetClassifier = "ResNetForImageClassification";
constexpr int64_t kMaxStageDepth = 256;

class TransformersResNet final : public torch::nn::Module, public BuiltIn {
 public:
  static constexpr bool kStateless = true;

  explicit TransformersResNet(const Options& config)
      : torch::nn::Module(ArchitectureName(config)),
        parts_(*this, fused),
        classifies_(name() == kResNetClassifier),
        image_channels_(config.Size("num_channels", 1, 3)),
        channels_(image_channels_) {
    const ModelSettings settings(config, computation);
    settings.Note(kFamilyKey, "resnet");
    settings.Note("architectures", classifies_ ? kResNetClassifier : "ResNetModel");
    const std::string prefix = classifies_ ? "resnet." : "";
    activation_ = settings.ActivationAt("hidden_act", "relu");
    stem_ = AddUnit(prefix + "embedder.embedder", config.Size("embedding_size", 1, 64), 7, 2,
                    activation_);
    const auto widths = config.Get<std::vector<int64_t>>("hidden_sizes", {256, 512, 1024, 2048});
    const auto depths = config.Get<std::vector<int64_t>>("depths", {3, 4, 6, 3});
    if (depths.empty() || depths.size() != widths.size() || depths.size() > 16 ||
        std::ranges::min(depths) < 1 || std::ranges::max(depths) > kMaxStageDepth ||
        std::ranges::min(widths) < 1)
      config.Refuse("depths", absl::StrCat("expected from 1 to ", kMaxStageDepth,
                                           " for each of hidden_sizes"));
    const bool first_stage_strides = settings.Get("downsample_in_first_stage", false);
    for (size_t stage = 0; stage < depths.size(); ++stage) {
      for (int64_t i = 0; i < depths[stage]; ++i) {
        AddBlock(settings, absl::StrCat(prefix, "encoder.stages.", stage, ".layers.", i),
                 widths[stage], i == 0 && (stage > 0 || first_stage_strides) ? 2 : 1);
      }
    }
    outputs_ = channels_;
    if (classifies_ && settings.LabelCount() > 0) {
      outputs_ = settings.LabelCount();
      classifier_ = parts_.Add("classifier.1", torch::nn::Linear(channels_, outputs_));
    }
  }

  void Describe(Description& description) const {
    ValueSpec& pixels = description.inputs[0];
    pixels.dtype = DType::kF32;
    pixels.shape = Shape{-1, image_channels_, -1, -1};
    pixels.example = TensorType{DType::kF32, {1, image_channels_, 224, 224}};
    const auto output = [](const char* name, Shape shape) {
      return ValueSpec{.name = name, .dtype = DType::kF32, .shape = std::move(shape)};
    };
    description.has_independent_rows = true;
    description.outputs = {output("logits", {-1, outputs_})};
    if (classifies_) return;
    description.outputs = {output("last_hidden_state", {-1, outputs_, -1, -1}),
                           output("pooler_output", {-1, outputs_, 1, 1})};
    description.unused_tensors = {"classifier.*"};
  }

  Values forward(const at::Tensor& pixel_values) const {
    at::Tensor x = MaxPool((*stem_)(pixel_values), 3, 2, 1);
    for (const auto& [units, shortcut] : blocks_) {
      const at::Tensor residual = shortcut != nullptr ? (*shortcut)(x) : x;
      for (const FusedLayer* unit : units)
        x = (*unit)(x, unit == units.back() ? residual : at::Tensor());
    }
    const at::Tensor pooled = x.mean({2, 3}, /*keepdim=*/!classifies_);
    if (!classifies_) return {{"last_hidden_state", x}, {"pooler_output", pooled}};
    return {{"logits", classifier_ ? classifier_.ptr()->forward(pooled) : pooled}};
  }

 private:
  struct Block {
    std::vector<const FusedLayer*> units;
    const FusedLayer* shortcut = nullptr;
  };

  const FusedLayer* AddUnit(const std::string& path, int64_t outputs, int64_t size, int64_t stride,
                            Activation activation) {
    torch::nn::Conv2dOptions options(std::exchange(channels_, outputs), outputs, size);
    options.stride(stride).padding(size / 2).bias(false);
    return &parts_.AddConvolution(path + ".convolution", options, path + ".normalization",
                                  activation);
  }

  // Whatever hidden_act says, transformers uses ReLU inside a block.
  void AddBlock(const ModelSettings& settings, const std::string& path, int64_t width,
                int64_t stride) {
    Block& block = blocks_.emplace_back();
    if (const int64_t inputs = channels_; inputs != width || stride > 1) {
      block.shortcut = AddUnit(path + ".shortcut", width, 1, stride, Activation::kNone);
      channels_ = inputs;
    }
    const auto add = [&](int64_t outputs, int64_t size, int64_t own_stride,
                         Activation activation = Activation::kRelu) {
      block.units.push_back(AddUnit(absl::StrCat(path, ".layer.", block.units.size()), outputs,
                                    size, own_stride, activation));
    };
    const auto type = settings.Get<std::string>("layer_type", "bottleneck");
    if (type == "basic") {
      add(width, 3, stride);
      add(width, 3, 1, activation_);
    } else if (type == "bottleneck") {
      const bool strides_first = settings.Get("downsample_in_bottleneck", false);
      add(width / 4, 1, strides_first ? stride : 1);
      add(width / 4, 3, strides_first ? 1 : stride);
      add(width, 1, 1, activation_);
    } else {
      RefuseOption(settings.config(), "layer_type");
    }
  }

  Parts parts_;
  const bool classifies_;
  const int64_t image_channels_;
  int64_t channels_;  // of the last layer that was added
  int64_t outputs_ = 0;
  Activation activation_{};
  const FusedLayer* stem_ = nullptr;
  std::vector<Block> blocks_;
  torch::nn::Linear classifier_ = nullptr;
};

}  // namespace

const Architecture* FindTransformersResNet(std::string_view name) {
  if (name != "resnet" && name != "ResNetModel" && name != kResNetClassifier) return nullptr;
  static const absl::NoDestructor<Architecture> architecture(
      ArchitectureOf<TransformersResNet>("pixel_values"));
  return architecture.get();
}

}  // namespace torchd
