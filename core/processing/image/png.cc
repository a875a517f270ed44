#include <png.h>

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

#include "core/processing/assets.h"
#include "core/processing/image/decode.h"

namespace torchd::image {
namespace {

// For text chunks, which are compressed and are kept in memory.
constexpr size_t kMaxChunkBytes = 1 << 20;
constexpr uint32_t kMaxChunks = 64;
constexpr std::array<png_byte, 5> kExifChunk = {"eXIf"};

[[noreturn]] void OnPngError(png_structp /*reader*/, png_const_charp message) {
  Reject("the PNG file cannot be read: ", message);
}

void ReadPngBytes(png_structp reader, png_bytep out, size_t size) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(reader));
  if (size > rest.size()) png_error(reader, "it is cut off");
  rest.remove_prefix(rest.copy(reinterpret_cast<char*>(out), size));
}

// libpng's own reader drops EXIF data that starts with "Exif", which some editors write.
int ReadOtherChunk(png_structp reader, png_unknown_chunkp chunk) {
  if (std::ranges::equal(chunk->name, kExifChunk)) {
    static_cast<Picture*>(png_get_user_chunk_ptr(reader))
        ->exif.assign(chunk->data, chunk->data + chunk->size);
  }
  return 1;  // libpng may drop it
}

// As ImageMagick writes it: three lines of heading, and then lines of hexadecimal digits.
std::string RawProfileIn(std::string_view text) {
  const std::vector<std::string_view> parts = absl::StrSplit(text, absl::MaxSplits('\n', 3));
  std::string bytes;
  return absl::HexStringToBytes(absl::StrReplaceAll(parts.back(), {{"\n", ""}}), &bytes) ? bytes
                                                                                         : "";
}

}  // namespace

void ReadPng(std::string_view bytes, Picture& picture) {
  png_structp reader = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, OnPngError,
                                              [](png_structp, png_const_charp) {});
  png_infop info = png_create_info_struct(reader);
  const absl::Cleanup destroy = [&] { png_destroy_read_struct(&reader, &info, nullptr); };
  png_set_read_fn(reader, &bytes, ReadPngBytes);
  png_set_chunk_malloc_max(reader, kMaxChunkBytes);
  png_set_chunk_cache_max(reader, kMaxChunks);
  png_set_keep_unknown_chunks(reader, PNG_HANDLE_CHUNK_NEVER, kExifChunk.data(), 1);
  png_set_read_user_chunk_fn(reader, &picture, ReadOtherChunk);
  png_read_info(reader, info);
  const size_t height = png_get_image_height(reader, info);
  const size_t width = png_get_image_width(reader, info);
  uint8_t* const pixels =
      picture.allocate(static_cast<int64_t>(height), static_cast<int64_t>(width), 3);

  png_set_expand(reader);
  png_set_strip_16(reader);
  png_set_strip_alpha(reader);
  png_set_gray_to_rgb(reader);
  const int passes = png_set_interlace_handling(reader);
  png_read_update_info(reader, info);
  for (int pass = 0; pass < passes; ++pass) {
    for (size_t row = 0; row < height; ++row)
      png_read_row(reader, pixels + (row * width * 3), nullptr);
  }
  png_read_end(reader, info);

  png_textp texts = nullptr;
  const int count = png_get_text(reader, info, &texts, nullptr);
  for (const png_text& text : std::span(texts, count)) {
    if (std::string_view(text.key) == "XML:com.adobe.xmp") picture.xmp = text.text;
    if (std::string_view(text.key) == "Raw profile type exif" && picture.exif.empty())
      picture.exif = RawProfileIn(text.text);
  }
}

}  // namespace torchd::image
