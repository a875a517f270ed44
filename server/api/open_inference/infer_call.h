// An inference request of the Open Inference Protocol, whichever transport it came by.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "core/base/status.h"
#include "core/dispatch/call.h"
#include "server/api/open_inference/tensors.h"

namespace torchd::oip {

using Parameter = std::variant<bool, int64_t, double, std::string>;
using Parameters = std::vector<std::pair<std::string, Parameter>>;

// Reads the protocol's version text, which is a number or a label.
void ChooseVersion(std::string_view version, PredictRequest& request);

// A transport derives from this class, and calls SetParameters, AddInput and AskFor as it decodes.
// Unknown parameters are ignored, unless ignoring them would change the answer.
class InferCall : public PredictCall {
 public:
  absl::Status SetParameters(const Parameters& parameters);
  absl::Status AddInput(Tensor tensor, const Parameters& parameters);
  absl::Status AskFor(std::string name, const Parameters& parameters);

  // Refuses shared memory. Call this before decoding an input, as such an input has no elements.
  static absl::Status CheckTensorParameters(const Parameters& parameters);

 protected:
  // The outputs that were asked for, in that order, or else all; or the failure, in the protocol's
  // words. To be called once, with what Respond got.
  absl::StatusOr<std::vector<Tensor>> TakeOutputs(const absl::Status& result);

  // Fails if the transport cannot send these outputs.
  virtual absl::Status CheckOutputs(std::span<const Tensor> outputs) const = 0;

 private:
  struct Wanted {
    std::string name;
    std::string own_name;  // the name in the signature
    int64_t classes = 0;
  };

  absl::Status Adapt(const Version& version) override;
  absl::Status AdaptInputs(const Version& version);
  absl::Status Accept(const Version& version, const PredictResponse& response) override;

  Parameters parameters_;
  std::vector<Tensor> inputs_;
  std::vector<Wanted> wanted_;
  std::vector<Tensor> outputs_;
  int64_t timeout_micros_ = 0;
  int64_t priority_level_ = 0;
  int64_t rows_ = 0;  // the size of the first input's first dimension
  const Signature* method_ = nullptr;
};

}  // namespace torchd::oip
