#include <webp/demux.h>

#include <algorithm>
#include <memory>

#include "core/processing/assets.h"
#include "core/processing/image/decode.h"

namespace torchd::image {
namespace {

std::string WebpChunk(const WebPDemuxer* file, const char* name) {
  WebPChunkIterator found;
  if (WebPDemuxGetChunk(file, name, 1, &found) == 0) return "";
  std::string bytes(found.chunk.bytes, found.chunk.bytes + found.chunk.size);
  WebPDemuxReleaseChunkIterator(&found);
  return bytes;
}

}  // namespace

void ReadWebp(std::string_view bytes, Picture& picture) {
  constexpr std::string_view kDamaged = "the WebP file is damaged or cut off";
  const WebPData data{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
  const std::shared_ptr<WebPDemuxer> file(WebPDemux(&data), WebPDemuxDelete);
  if (file == nullptr) Reject(kDamaged);
  const int64_t height = WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_HEIGHT);
  const int64_t width = WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_WIDTH);
  uint8_t* const pixels = picture.allocate(height, width, 4);
  picture.exif = WebpChunk(file.get(), "EXIF");
  picture.xmp = WebpChunk(file.get(), "XMP ");

  // The decoder for animations reads still images too.
  const std::shared_ptr<WebPAnimDecoder> decoder(WebPAnimDecoderNew(&data, nullptr),
                                                 WebPAnimDecoderDelete);
  uint8_t* frame = nullptr;
  if (int time = 0; decoder == nullptr || WebPAnimDecoderGetNext(decoder.get(), &frame, &time) == 0)
    Reject(kDamaged);
  std::copy_n(frame, height * width * 4, pixels);
}

}  // namespace torchd::image
