// jpeglib.h needs FILE and size_t to be declared first.
// clang-format off
#include <cstdio>
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <array>
#include <span>

#include "absl/cleanup/cleanup.h"

#include "core/processing/assets.h"
#include "core/processing/image/decode.h"

namespace torchd::image {
namespace {

// Each scan of a progressive file goes over the whole image. Encoders write about ten.
constexpr int kMaxScans = 100;

[[noreturn]] void OnJpegError(j_common_ptr reader) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  reader->err->format_message(reader, message.data());
  Reject("the JPEG file cannot be read: ", message.data());
}

// After most warnings libjpeg would make up the rest of the pixels.
void OnJpegMessage(j_common_ptr reader, int level) {
  const int code = reader->err->msg_code;
  const bool is_harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR ||
                           code == JWRN_ADOBE_XFORM || code == JWRN_NOT_SEQUENTIAL;
  if (level < 0 && !is_harmless) OnJpegError(reader);
}

void OnJpegProgress(j_common_ptr reader) {
  if (reinterpret_cast<j_decompress_ptr>(reader)->input_scan_number > kMaxScans)
    Reject("the JPEG file has more than ", kMaxScans, " scans");
}

// A JPEG file stores each ink inverted, so 255 is none of it.
void InksToRgb(std::span<uint8_t> row) {
  for (size_t pixel = 0; pixel < row.size(); pixel += 4) {
    const int white = row[pixel + 3];
    for (uint8_t& value : row.subspan(pixel, 3))
      value = white - ((((255 - value) * white) + 127) / 255);
  }
}

}  // namespace

void ReadJpeg(std::string_view bytes, Picture& picture) {
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{.progress_monitor = OnJpegProgress};
  jpeg_decompress_struct reader{.err = jpeg_std_error(&errors)};
  errors.error_exit = OnJpegError;
  errors.emit_message = OnJpegMessage;
  jpeg_create_decompress(&reader);
  const absl::Cleanup destroy = [&] { jpeg_destroy_decompress(&reader); };
  reader.progress = &progress;
  jpeg_mem_src(&reader, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  jpeg_save_markers(&reader, JPEG_APP0 + 1, 0xFFFF);
  jpeg_read_header(&reader, TRUE);
  for (jpeg_saved_marker_ptr marker = reader.marker_list; marker != nullptr;
       marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    (data.starts_with("Exif") ? picture.exif : picture.xmp).append(data);
  }

  const bool has_inks = reader.out_color_space == JCS_CMYK;
  if (!has_inks) reader.out_color_space = JCS_RGB;
  const int64_t channels = has_inks ? 4 : 3;
  const size_t row_size = reader.image_width * channels;
  uint8_t* const pixels = picture.allocate(reader.image_height, reader.image_width, channels);
  jpeg_start_decompress(&reader);
  while (reader.output_scanline < reader.output_height) {
    uint8_t* row = pixels + (reader.output_scanline * row_size);
    jpeg_read_scanlines(&reader, &row, 1);
    if (has_inks) InksToRgb({row, row_size});
  }
}

}  // namespace torchd::image
