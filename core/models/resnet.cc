#include "core/models/resnet.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "torch/nn/modules/batchnorm.h"
#include "torch/nn/modules/conv.h"
#include "torch/nn/modules/linear.h"
#include "torch/nn/modules/normalization.h"

#include "core/kernels/operators.h"
#include "core/models/catalog.h"
#include "core/models/resnet_variant.h"
#include "core/module/eager/fused.h"
#include "core/module/eager/register.h"

namespace torchd {
namespace {

namespace nn = torch::nn;
using AntiAlias = ResNetVariant::AntiAlias;
using Attention = ResNetVariant::Attention;

// The network is a chain of steps, each holding the layers that it registered.
using Step = std::function<at::Tensor(const at::Tensor&)>;

// A convolution and its norm, then a residual if that is defined, then an activation.
using Unit = std::function<at::Tensor(const at::Tensor& x, const at::Tensor& residual)>;

Step Alone(Unit unit) {
  return [unit = std::move(unit)](const at::Tensor& x) { return unit(x, {}); };
}

Step Chain(std::vector<Step> steps) {
  return [steps = std::move(steps)](at::Tensor x) {
    for (const Step& step : steps) x = step(x);
    return x;
  };
}

template <typename Layer>
Step Add(nn::Module& owner, const std::string& name, Layer layer) {
  return [layer = owner.register_module(name, std::move(layer))](const at::Tensor& x) {
    return layer->forward(x);
  };
}

at::Tensor Relu(const at::Tensor& x) { return x.relu_(); }

at::Tensor Blur(const at::Tensor& x) {
  const at::Tensor taps = at::tensor({0.25, 0.5, 0.25}, x.options());
  const int64_t channels = x.size(1);
  return at::conv2d(at::reflection_pad2d(x, {1, 1, 1, 1}),
                    taps.outer(taps).expand({channels, 1, 3, 3}), {}, /*stride=*/2,
                    /*padding=*/at::IntArrayRef{0}, /*dilation=*/1, channels);
}

// Adds the layers, and tracks the current number of channels.
class Builder {
 public:
  Builder(const ResNetVariant& variant, int64_t channels, FusedLayers& fused)
      : variant_(variant), channels_(channels), fused_(fused) {}

  int64_t channels() const { return channels_; }

  Step Stem(nn::Module& net) {
    const auto& widths = variant_.deep_stem;
    if (!widths) return Chain({Rectify(Conv(net, "conv1", 64, 7, 2), net, "bn1"), StemPool(net)});
    nn::Module& stem = AddGroup(net, "conv1", "Sequential");
    return Chain({Rectify(Conv(stem, "0", (*widths)[0], 3, 2), stem, "1"),
                  Rectify(Conv(stem, "3", (*widths)[1], 3), stem, "4"),
                  Rectify(Conv(stem, "6", (*widths)[2], 3), net, "bn1"), StemPool(net)});
  }

  Step Block(nn::Module& block, int64_t planes, int64_t stride) {
    const int64_t inputs = channels_;
    const bool smooths = stride > 1 && variant_.anti_alias != AntiAlias::kNone;
    const auto strided = [&](const char* conv, const char* norm, int64_t width, int64_t groups) {
      const Step step =
          Rectify(Conv(block, conv, width, 3, smooths ? 1 : stride, groups), block, norm);
      return smooths ? Chain({step, Smooth()}) : step;
    };
    const bool attends = variant_.attention != Attention::kNone;
    const Activation activation = attends ? Activation::kNone : Activation::kRelu;
    Step first;
    Unit last;
    if (variant_.bottleneck) {
      const int64_t width = planes * variant_.group_width / 64 * variant_.groups;
      first = Chain({Rectify(Conv(block, "conv1", width, 1), block, "bn1"),
                     strided("conv2", "bn2", width, variant_.groups)});
      last = Norm(Conv(block, "conv3", planes * 4, 1), block, "bn3", activation);
    } else {
      first = strided("conv1", "bn1", planes, 1);
      last = Norm(Conv(block, "conv2", planes, 3), block, "bn2", activation);
    }
    if (attends) {
      last = [branch = Chain({Alone(last), Attend(block)})](const at::Tensor& x,
                                                            const at::Tensor& residual) {
        return branch(x).add_(residual).relu_();
      };
    }
    const Step shortcut =
        stride > 1 || inputs != channels_ ? Shortcut(block, inputs, stride) : Chain({});
    return [first, last, shortcut](const at::Tensor& x) { return last(first(x), shortcut(x)); };
  }

 private:
  nn::Conv2d Conv(nn::Module& owner, const char* name, int64_t outputs, int64_t size,
                  int64_t stride = 1, int64_t groups = 1) {
    nn::Conv2dOptions options(std::exchange(channels_, outputs), outputs, size);
    options.stride(stride).padding(size / 2).groups(groups).bias(false);
    return owner.register_module(name, nn::Conv2d(options));
  }

  Unit Norm(const nn::Conv2d& conv, nn::Module& owner, const char* name,
            Activation activation = Activation::kNone) const {
    if (!variant_.group_norm) {
      return std::cref(fused_.emplace_back(
          conv, owner.register_module(name, nn::BatchNorm2d(channels_)), activation));
    }
    return [&layer = fused_.emplace_back(conv, nullptr, Activation::kNone),
            norm = Add(owner, name, nn::GroupNorm(32, channels_)),
            after = Epilogue{activation}](const at::Tensor& x, const at::Tensor& residual) {
      // LibTorch's channels-last kernel loses the variance of a nearly flat image.
      return after.Apply(norm(layer(x).contiguous()), residual);
    };
  }

  Step Rectify(const nn::Conv2d& conv, nn::Module& owner, const char* norm) const {
    return Alone(Norm(conv, owner, norm, Activation::kRelu));
  }

  // Halves the size without a strided convolution's aliasing.
  Step Smooth() const {
    if (variant_.anti_alias == AntiAlias::kBlur) return Blur;
    return [](const at::Tensor& x) { return at::avg_pool2d(x, 2); };
  }

  Step StemPool(nn::Module& net) {
    if (variant_.convolves_for_stem_pool) {
      nn::Module& pool = AddGroup(net, "maxpool", "Sequential");
      return Rectify(Conv(pool, "0", channels_, 3, 2), pool, "1");
    }
    if (variant_.anti_alias == AntiAlias::kAverage) return Smooth();
    const int64_t stride = variant_.anti_alias == AntiAlias::kBlur ? 1 : 2;
    const Step pool = [stride](const at::Tensor& x) { return MaxPool(x, 3, stride, 1); };
    return stride == 1 ? Chain({pool, Smooth()}) : pool;
  }

  Step Shortcut(nn::Module& block, int64_t inputs, int64_t stride) {
    nn::Module& shortcut = AddGroup(block, "downsample", "Sequential");
    const int64_t outputs = std::exchange(channels_, inputs);
    if (!variant_.pools_shortcut)
      return Alone(Norm(Conv(shortcut, "0", outputs, 1, stride), shortcut, "1"));
    const Step pool = [stride](const at::Tensor& x) {
      return stride == 1 ? x
                         : at::avg_pool2d(x, 2, stride, 0, /*ceil_mode=*/true,
                                          /*count_include_pad=*/false);
    };
    return Chain({pool, Alone(Norm(Conv(shortcut, "1", outputs, 1), shortcut, "2"))});
  }

  // Channel attention: scales each channel by a function of all the channels' means.
  Step Attend(nn::Module& block) const {
    Step gate;
    if (variant_.attention == Attention::kSqueezeExcite) {
      nn::Module& se = AddGroup(block, "se", "SEModule");
      const int64_t narrow = std::max<int64_t>(8, (channels_ / variant_.squeeze + 4) / 8 * 8);
      gate = Chain({Add(se, "fc1", nn::Conv2d(channels_, narrow, 1)), Relu,
                    Add(se, "fc2", nn::Conv2d(narrow, channels_, 1))});
    } else {
      const auto reach = static_cast<int64_t>((std::log2(channels_) + 1) / 2);
      const int64_t size = std::max<int64_t>(3, reach / 2 * 2 + 1);
      gate = [conv = Add(AddGroup(block, "se", "EcaModule"), "conv",
                         nn::Conv1d(nn::Conv1dOptions(1, 1, size).padding(size / 2).bias(false)))](
                 const at::Tensor& means) {
        return conv(means.flatten(1).unsqueeze(1)).view_as(means);
      };
    }
    return [gate](const at::Tensor& x) {
      return x * gate(x.mean({2, 3}, /*keepdim=*/true)).sigmoid_();
    };
  }

  const ResNetVariant variant_;
  int64_t channels_;
  FusedLayers& fused_;
};

// What timm's config.json says besides the architecture's name.
struct Settings {
  explicit Settings(const Options& config) {
    config.AllowUnknownKeys();  // other keys describe the data or the training
    const Options pretrained = config.Get("pretrained_cfg", config);
    input_size = pretrained.Get("input_size", input_size);
    if (input_size.size() != 3 || std::ranges::min(input_size) < 1)
      pretrained.Refuse("input_size", "expected channels, height and width");
    classes = config.Size("num_classes", 0, pretrained.Size("num_classes", 0, 1000));
    ReadPool(config);
    if (!config.Has("model_args")) return;
    const auto arguments = config.Get<Options>("model_args");
    input_size[0] = arguments.Size("in_chans", 1, input_size[0]);
    classes = arguments.Size("num_classes", 0, classes);
    ReadPool(arguments);
    for (const std::string& key : arguments.UnknownKeys()) {
      const bool for_training = key.starts_with("drop_") || key == "zero_init_last";
      if (!for_training && arguments.Has(key)) RefuseOption(arguments, key);
    }
  }

  void ReadPool(const Options& options) {
    pool = options.Get("global_pool", pool);
    if (pool != "avg" && pool != "max" && pool != "avgmax" && pool != "catavgmax")
      RefuseOption(options, "global_pool");
  }

  std::vector<int64_t> input_size = {3, 224, 224};
  int64_t classes = 0;  // with none, the output is the pooled features
  std::string pool = "avg";
};

Step GlobalPool(const std::string& pool) {
  return [pool](const at::Tensor& x) {
    if (pool == "max") return x.amax({2, 3});
    at::Tensor mean = x.mean({2, 3});
    if (pool == "avg") return mean;
    return pool == "avgmax" ? (mean + x.amax({2, 3})) / 2 : at::cat({mean, x.amax({2, 3})}, 1);
  };
}

class ResNet final : public nn::Module, public BuiltIn {
 public:
  static constexpr bool kStateless = true;

  explicit ResNet(const Options& config) : nn::Module("ResNet"), settings_(config) {
    const ResNetVariant variant = *ParseResNetName(ArchitectureName(config));
    computation = {{kFamilyKey, "timm"},
                   {"architecture", ArchitectureName(config)},
                   {"global_pool", settings_.pool}};
    Builder builder(variant, settings_.input_size[0], fused);
    std::vector<Step> steps = {builder.Stem(*this)};
    for (size_t stage = 0; stage < variant.blocks.size(); ++stage) {
      nn::Module& layer = AddGroup(*this, absl::StrCat("layer", stage + 1), "Sequential");
      for (int i = 0; i < variant.blocks[stage]; ++i) {
        nn::Module& block =
            AddGroup(layer, absl::StrCat(i), variant.bottleneck ? "Bottleneck" : "BasicBlock");
        steps.push_back(builder.Block(block, int64_t{64} << stage, stage > 0 && i == 0 ? 2 : 1));
      }
    }
    steps.push_back(GlobalPool(settings_.pool));
    outputs_ = builder.channels() * (settings_.pool == "catavgmax" ? 2 : 1);
    if (settings_.classes > 0) {
      steps.push_back(Add(*this, "fc", nn::Linear(outputs_, settings_.classes)));
      outputs_ = settings_.classes;
    }
    network_ = Chain(std::move(steps));
  }

  void Describe(Description& description) const {
    const std::vector<int64_t>& size = settings_.input_size;
    ValueSpec& x = description.inputs[0];
    x.dtype = description.outputs[0].dtype = DType::kF32;
    x.shape = Shape{-1, size[0], -1, -1};
    x.example = TensorType{DType::kF32, {1, size[0], size[1], size[2]}};
    description.outputs[0].shape = Shape{-1, outputs_};
    description.has_independent_rows = true;
    if (settings_.classes == 0) description.unused_tensors = {"fc.*"};
  }

  at::Tensor forward(const at::Tensor& x) const { return network_(x); }

 private:
  const Settings settings_;
  int64_t outputs_ = 0;
  Step network_;
};

}  // namespace

const Architecture* FindResNet(std::string_view name) {
  if (!ParseResNetName(name)) return nullptr;
  static const absl::NoDestructor<Architecture> architecture(ArchitectureOf<ResNet>("x"));
  return architecture.get();
}

}  // namespace torchd
