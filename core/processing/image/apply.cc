// Applies an ImageRecipe. ATen's resizing of bytes is the one that torchvision calls.
#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "core/processing/image/recipe.h"

namespace torchd {
namespace {

// A sliver of an image would otherwise become huge when its shorter side is enlarged.
constexpr int64_t kMaxResizedPixels = int64_t{32} << 20U;

// Pillow's conversion to the mode "L".
at::Tensor InGrey(const at::Tensor& image) {
  const at::Tensor weights = at::tensor({19595, 38470, 7471}, at::kInt).view({1, 3, 1, 1});
  return (image * weights).sum(1, true).add_(0x8000).div_(0x10000, "floor").to(at::kByte);
}

at::Tensor Resampled(const at::Tensor& image, at::IntArrayRef size, ImageRecipe::Filter filter) {
  if (image.sizes().slice(2) == size) return image;
  switch (filter) {
    case ImageRecipe::Filter::kNearest:
      return at::_upsample_nearest_exact2d(image, size);
    case ImageRecipe::Filter::kLanczos:
#if __has_include(<ATen/ops/_upsample_lanczos2d_aa.h>)
      return at::_upsample_lanczos2d_aa(image, size, /*align_corners=*/false);
#else
      Reject("this LibTorch has no Lanczos filter; build torchd against a later PyTorch");
#endif
    case ImageRecipe::Filter::kBilinear:
      return at::_upsample_bilinear2d_aa(image, size, /*align_corners=*/false);
    default:
      return at::_upsample_bicubic2d_aa(image, size, /*align_corners=*/false);
  }
}

at::Tensor Resized(at::Tensor image, const ImageRecipe& recipe) {
  const int64_t height = image.size(2);
  const int64_t width = image.size(3);
  ImageRecipe::Size size = recipe.size.value_or(ImageRecipe::Size{height, width});
  if (const int64_t shorter = std::ranges::min(size); recipe.shorter_side > 0) {
    for (int64_t& side : size) side = side * recipe.shorter_side / shorter;
  }
  if (size[0] * size[1] > kMaxResizedPixels) {
    Reject("it has ", width, " by ", height, " pixels, and would have more than ",
           kMaxResizedPixels, " once it is resized");
  }
  // Values are rounded after each direction, so the order matters. ATen changes the width first.
  // Pillow 13 changes the height first if that loses over twice as many pixels as the width.
  if (recipe.is_timm && height - size[0] > std::max<int64_t>(0, 2 * (width - size[1])))
    image = Resampled(image, {size[0], width}, recipe.filter);
  return Resampled(image, size, recipe.filter);
}

// A side that is too short is padded with black.
at::Tensor Cropped(at::Tensor image, const ImageRecipe::Size& crop, bool rounds) {
  for (const int64_t dim : {2, 3}) {
    const int64_t side = crop[dim - 2];
    const int64_t spare = image.size(dim) - side;
    if (spare < 0) {
      std::array<int64_t, 4> padding{};
      padding[dim == 3 ? 0 : 2] = -spare / 2;
      padding[dim == 3 ? 1 : 3] = (1 - spare) / 2;
      image = at::constant_pad_nd(image, padding);
    } else {
      // Python rounds a half to the even number.
      image = image.narrow(dim, (spare / 2) + (rounds && spare % 4 == 3 ? 1 : 0), side);
    }
  }
  return image;
}

}  // namespace

at::Tensor ImageRecipe::Apply(const at::Tensor& pixels) const {
  at::Tensor image = pixels.unsqueeze(0).permute({0, 3, 1, 2});
  image = Resized(is_grey ? InGrey(image) : image, *this);
  if (crop) image = Cropped(image, *crop, is_timm);
  return image.contiguous()
      .to(at::kFloat)
      .mul_(scale)
      .sub_(at::tensor(mean).view({-1, 1, 1}))
      .div_(at::tensor(deviation).view({-1, 1, 1}));
}

}  // namespace torchd
