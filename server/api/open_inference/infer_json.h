// The JSON of an inference request and of its response.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "server/api/open_inference/infer_call.h"
#include "server/http/exchange.h"

namespace torchd {

inline constexpr std::string_view kJsonLengthHeader = "inference-header-content-length";

// How the request wants its response encoded.
struct ReplyForm {
  std::optional<std::string> id;
  bool is_binary = false;          // the default for outputs
  std::vector<bool> is_binary_at;  // for each requested output

  bool IsBinary(size_t output) const {
    return output < is_binary_at.size() ? is_binary_at[output] : is_binary;
  }
};

// Even on failure, `form` has whatever was decoded so far.
absl::Status DecodeInfer(const HttpRequest& request, oip::InferCall& call, ReplyForm& form);

absl::Status CheckEncodable(std::span<const oip::Tensor> outputs, const ReplyForm& form);

// REQUIRES: CheckEncodable has passed.
HttpResponse EncodeInfer(std::string_view model, int64_t version,
                         std::span<const oip::Tensor> outputs, const ReplyForm& form);

}  // namespace torchd
