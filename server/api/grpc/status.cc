#include "server/api/grpc/status.h"

#include <string>

namespace torchd {

grpc::Status ToGrpc(const absl::Status& status) {
  constexpr size_t kMaxWireSize = 6000;
  std::string message;
  size_t wire_size = 0;
  for (const char letter : status.message()) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool continues_a_character = (byte & 0xc0U) == 0x80;
    if (wire_size >= kMaxWireSize && !continues_a_character) {
      message += "...";
      break;
    }
    message += letter;
    wire_size += byte < 0x20 || byte > 0x7e || byte == '%' ? 3 : 1;  // percent-encoding
  }
  return {static_cast<grpc::StatusCode>(status.code()), message};
}

}  // namespace torchd
