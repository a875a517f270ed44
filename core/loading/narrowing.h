// Chooses the layers of a version that run in a precision below F32.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/adapter/adapter.h"
#include "core/base/status.h"
#include "core/loading/forms.h"
#include "core/version/accuracy.h"

namespace torchd {

inline constexpr StatusTag kTooInaccurate("torchd/too-inaccurate");

// Not thread-safe. Its methods may throw. After one succeeds the version has the form that was
// asked for, and after a failure it has some other form.
class Narrowing {
 public:
  // REQUIRES: the version has its plain form, or a form in F32 that has passed its check.
  Narrowing(Version& version, const Blueprint& blueprint, WeightReader& weights, Prober& prober);

  // Narrows as many layers as the config's accuracy and gates allow. UNIMPLEMENTED says why the
  // version should run in F32 instead. An error with kTooInaccurate says that it must be refused.
  // The version is judged with those of `updates` that fit beside its layers, and is left with
  // their terms.
  absl::StatusOr<PrecisionChoice> Choose(const RecentProbes& recent,
                                         std::span<const LowRankUpdate> updates);

  // For a version that has made its choice. It is not judged again, as the requests that it was
  // judged on may be gone.
  absl::Status Apply(const PrecisionChoice& choice);

 private:
  struct Form {
    std::vector<Precision> by_layer;
    std::shared_ptr<const PreparedModule> prepared;
    Accuracy accuracy;
    std::vector<double> losses;  // for each real input
    absl::Status gates;
  };

  // Makes one layer wider.
  struct Step {
    size_t layer;
    Precision to;
    double worth;  // the loss that it removes, for the time that it adds
  };

  void Use(std::shared_ptr<const PreparedModule> form);
  absl::Status UseNewForm(std::span<const Precision> by_layer = {});
  absl::Status AddTerms(std::span<const LowRankUpdate> updates);
  absl::Status SetAsideUnusedLayers(Precision precision);
  absl::StatusOr<Form> Judge(std::vector<Precision> by_layer);
  bool Passes(const Form& form) const;
  absl::StatusOr<Form> Narrowest(Precision precision);
  absl::StatusOr<std::vector<Step>> StepsToFp32(const Form& narrow);
  absl::StatusOr<PrecisionChoice> ChooseFastest();
  absl::StatusOr<double> SecondsOf(const std::shared_ptr<const PreparedModule>& form);
  PrecisionChoice Adopt(Precision precision, const Form& form);

  Version& version_;
  const Blueprint& blueprint_;
  WeightReader& weights_;
  Prober& prober_;
  std::vector<size_t> candidates_;  // the layers that would gain
  std::vector<int64_t> work_;       // by layer: its multiplications on the real inputs
  Expectations real_;
  bool judges_gates_ = false;  // false if they fail anyway, which is reported later
};

}  // namespace torchd
