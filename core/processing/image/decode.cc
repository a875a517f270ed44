#include "core/processing/image/decode.h"

#include <ATen/ops/empty.h>

#include <vector>

#include "absl/strings/strip.h"
#include "re2/re2.h"

#include "core/processing/assets.h"

namespace torchd {
namespace {

using ImageReader = void (*)(std::string_view, image::Picture&);

ImageReader ReaderFor(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xD8\xFF")) return image::ReadJpeg;
  if (bytes.starts_with("\x89PNG\r\n\x1A\n")) return image::ReadPng;
  if (bytes.starts_with("RIFF") && bytes.size() > 12 && bytes.substr(8, 4) == "WEBP")
    return image::ReadWebp;
  return nullptr;
}

// EXIF data is a TIFF file: a byte order, the offset of a directory, and there a count and entries
// of 12 bytes. Returns nothing if it states no orientation.
std::optional<uint32_t> ExifOrientation(std::string_view exif) {
  constexpr uint32_t kOrientationTag = 0x0112;
  constexpr uint32_t kLongType = 4;
  exif = absl::StripPrefix(exif, std::string_view("Exif\0\0", 6));
  const bool is_little_endian = exif.starts_with("II");
  const auto number = [&](uint64_t offset, uint64_t size) {
    uint32_t value = 0;
    for (uint64_t i = 0; i < size && offset + size <= exif.size(); ++i)
      value = (value << 8U) |
              static_cast<uint8_t>(exif[offset + (is_little_endian ? size - 1 - i : i)]);
    return value;
  };
  const uint64_t directory = number(4, 4);
  for (uint64_t i = 0; i < number(directory, 2); ++i) {
    const uint64_t entry = directory + 2 + (12 * i);
    if (number(entry, 2) == kOrientationTag)
      return number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
  }
  return std::nullopt;
}

at::Tensor Upright(at::Tensor pixels, const image::Picture& picture) {
  static constexpr LazyRE2 kInXmp = {R"(tiff:Orientation(?:="|>)([1-8]))"};
  const std::optional<uint32_t> in_exif = ExifOrientation(picture.exif);
  uint32_t orientation = in_exif.value_or(0);
  if (!in_exif) RE2::PartialMatch(picture.xmp, *kInXmp, &orientation);
  if (orientation < 2 || orientation > 8) return pixels;
  // 5 to 8 are 1 to 4 with rows and columns exchanged. Those are: as it is, mirrored, turned by
  // half, and upside down.
  if (orientation > 4) pixels = pixels.transpose(0, 1);
  const std::vector<std::vector<int64_t>> flips = {{}, {1}, {0, 1}, {0}};
  return pixels.flip(flips[(orientation - 1) % 4]);
}

}  // namespace

bool LooksLikeImage(std::string_view bytes) { return ReaderFor(bytes) != nullptr; }

at::Tensor DecodeImage(std::string_view bytes, const std::function<void(int64_t)>& admit) {
  const ImageReader read = ReaderFor(bytes);
  if (read == nullptr) Reject("it is not a JPEG, PNG or WebP file");
  at::Tensor pixels;
  image::Picture picture{.allocate = [&](int64_t height, int64_t width, int64_t channels) {
    if (height * width > kMaxImagePixels)
      Reject("it has ", width, " by ", height, " pixels; the limit is ", kMaxImagePixels,
             " in all");
    admit(height * width);
    pixels = at::empty({height, width, channels}, at::kByte);
    return pixels.mutable_data_ptr<uint8_t>();
  }};
  read(bytes, picture);
  return Upright(pixels.narrow(2, 0, 3), picture).contiguous();
}

}  // namespace torchd
