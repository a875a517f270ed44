// Reads JPEG, PNG and WebP files, as Pillow's exif_transpose() and convert("RGB") would.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace torchd {

inline constexpr int64_t kMaxImagePixels = 100'000'000;

// Whether the bytes start as a file of one of the three formats does.
bool LooksLikeImage(std::string_view bytes);

// Gives an upright U8 tensor of height by width by RGB. Any alpha is dropped, and an animation
// gives its first frame. Calls `admit` with the number of pixels before it decodes them. May throw.
at::Tensor DecodeImage(std::string_view bytes, const std::function<void(int64_t pixels)>& admit);

namespace image {

// What a format's reader fills in. Internal to core/processing/image.
struct Picture {
  // Checks the size that the file's header states, and makes room for the pixels.
  std::function<uint8_t*(int64_t height, int64_t width, int64_t channels)> allocate;
  std::string exif;
  std::string xmp;
};

// Each gives RGB, which may be followed by a fourth channel that is of no use. They may throw.
void ReadJpeg(std::string_view bytes, Picture& picture);
void ReadPng(std::string_view bytes, Picture& picture);
void ReadWebp(std::string_view bytes, Picture& picture);

}  // namespace image
}  // namespace torchd
