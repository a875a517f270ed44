// An inference request of the Open Inference Protocol, whichever transport it came by.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"

#include "core/serving/call.h"
#include "server/oip/tensors.h"

namespace torchd::oip {

using Parameter = std::variant<bool, int64_t, double, std::string>;
using Parameters = std::vector<std::pair<std::string, Parameter>>;

// Reads the protocol's version text, which is a number or a label.
void ChooseVersion(std::string_view version, PredictRequest& request);

// A transport derives from this, and calls the first three as it decodes. Parameters that torchd
// does not know are passed over, unless that would change the answer.
class InferCall : public PredictCall {
 public:
  absl::Status SetParameters(const Parameters& parameters);
  absl::Status AddInput(Tensor tensor, const Parameters& parameters);
  absl::Status AskFor(std::string name, const Parameters& parameters);

  // Shared memory is the one reason for an input to have no elements.
  static absl::Status CheckTensorParameters(const Parameters& parameters);

 protected:
  // The outputs that were asked for, in that order; or else all. It lets go of the version, and
  // must be called for a failure too.
  absl::StatusOr<std::vector<Tensor>> Pack(const absl::StatusOr<PredictResponse>& response);

 private:
  struct Wanted {
    std::string name;
    std::string own_name;  // the signature's
    int64_t classes = 0;
  };

  absl::Status Adapt(const std::shared_ptr<Version>& version) override;

  std::vector<Tensor> inputs_;
  std::vector<Wanted> wanted_;
  std::shared_ptr<Version> routed_;
  const Signature* method_ = nullptr;
};

}  // namespace torchd::oip
