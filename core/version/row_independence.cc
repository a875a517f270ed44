#include "core/version/row_independence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ATen/ops/arange.h"

#include "core/base/text.h"
#include "core/version/answers.h"
#include "core/version/batching.h"
#include "core/version/padded.h"
#include "core/version/run.h"

namespace torchd {
namespace {

constexpr int64_t kMaxCheckedRequests = 64;
constexpr double kExtreme = 1e4;  // fits in F16

// Other values that are likely to be valid too: the same ones in reverse and, with `shrink`,
// smaller. Ones and zeros stay as they are in an integer tensor, which may be a mask.
Values Vary(Values values, bool shrink) {
  for (NamedValue& value : values) {
    at::Tensor* tensor = value.tensor();
    if (tensor == nullptr) continue;
    const at::ScalarType dtype = tensor->scalar_type();
    // LibTorch has few operators for its rarer dtypes.
    at::Tensor wide = tensor
                          ->to(tensor->is_complex()          ? at::kComplexDouble
                               : tensor->is_floating_point() ? at::kDouble
                                                             : at::kLong)
                          .flip(-1);
    if (shrink)
      wide = wide.scalar_type() == at::kLong ? wide.sub(wide.div(2, "trunc"))
                                             : wide.mul(0.5).add(0.25);
    *tensor = wide.to(dtype);
  }
  return values;
}

// Spreads the floats between -`scale` and `scale`. Sets all of an integer tensor to its maximum
// (positive `scale`) or its minimum, as any other value might not be a valid index.
Values Extreme(Values values, double scale) {
  for (NamedValue& value : values) {
    at::Tensor* tensor = value.tensor();
    if (tensor == nullptr || tensor->numel() == 0) continue;
    const bool has_floats = tensor->is_floating_point() || tensor->is_complex();
    const at::Tensor wide =
        has_floats ? at::arange(1, tensor->numel() + 1, at::kDouble)
                         .square_()
                         .sin_()
                         .mul_(scale)
                         .view(tensor->sizes())
                   : (scale > 0 ? tensor->to(at::kLong).max() : tensor->to(at::kLong).min())
                         .expand(tensor->sizes());
    *tensor = wide.to(tensor->scalar_type()).contiguous();
  }
  return values;
}

// Multiplies the integers, to cross a threshold that the sample stays under. Zeros and ones stay,
// as they may be a mask.
Values Enlarged(Values values, int64_t factor) {
  for (NamedValue& value : values) {
    at::Tensor* tensor = value.tensor();
    if (tensor == nullptr || !at::isIntegralType(tensor->scalar_type(), /*includeBool=*/false))
      continue;
    const at::Tensor wide = tensor->to(at::kLong);
    *tensor = wide.mul(factor).where(wide.gt(1), wide).to(tensor->scalar_type());
  }
  return values;
}

// Small positive floats, which are on the other side of most thresholds from the extreme ones. A
// row of integers gets zeros for its second half, as padded ids and their mask have.
Values Mild(Values values) {
  for (NamedValue& value : values) {
    at::Tensor* tensor = value.tensor();
    if (tensor == nullptr || tensor->is_complex()) continue;
    const at::ScalarType dtype = tensor->scalar_type();
    if (tensor->is_floating_point()) {
      *tensor = tensor->to(at::kDouble).abs().tanh_().mul_(0.1).to(dtype);
    } else if (tensor->dim() > 1) {
      const at::Tensor padded = tensor->to(at::kLong).clone();
      padded.slice(-1, (padded.size(-1) + 1) / 2).zero_();
      *tensor = padded.to(dtype);
    }
  }
  return values;
}

class RowCheck {
 public:
  RowCheck(const Version& version, BatchVerdicts& verdicts, std::unique_ptr<Replica>& replica,
           const Probe& probe, Prober& prober, Values own)
      : version_(version),
        verdicts_(verdicts),
        prober_(prober),
        replica_(replica),
        probe_(probe),
        own_(std::move(own)),
        length_(LengthOf(version.padding, own_)),
        is_coarse_(version.narrow_layers > 0) {}

  absl::StatusOr<bool> Run() {
    if (length_ == 1) return false;
    Values shorter = own_;
    if (length_ > 1) Shorten(version_.padding, length_ * 3 / 4, shorter);
    Values other;
    std::optional<absl::StatusOr<Values>> other_alone;
    for (const bool shrink : {true, false}) {
      other = Vary(shorter, shrink);
      ABSL_ASSIGN_OR_RETURN(PlainValues variation, ToPlain(other));
      if (variation == probe_.inputs) continue;
      other_alone =
          OutputsOf(prober_.Run(version_, replica_, {probe_.method, std::move(variation)}));
      if (other_alone->ok()) break;
    }
    if (!other_alone) return false;
    ABSL_RETURN_IF_ERROR(
        Annotate(other_alone->status(), "it fails on other values, so a batch cannot be checked"));
    ABSL_ASSIGN_OR_RETURN(alone_, OutputsOf(prober_.Run(version_, replica_, probe_)));
    const absl::StatusOr<std::vector<Values>> pair = Together({&own_, &other});
    if (has_written_) return false;
    ABSL_RETURN_IF_ERROR(pair.status());
    ABSL_RETURN_IF_ERROR(
        RequireSame(IsAsAlone((*pair)[0]) && SameAnswers(**other_alone, (*pair)[1], is_coarse_)));

    // Kernels round identically in batches of the same shape, so here even columns of small values
    // can be compared.
    if (const auto twins = Together({&own_, &shorter}); twins.ok()) {
      ABSL_RETURN_IF_ERROR(RequireSame(SameColumns((*twins)[0], (*pair)[0], is_coarse_)));
    }
    for (const double scale : {kExtreme, -kExtreme, std::nan("")})
      ABSL_RETURN_IF_ERROR(CheckBeside(own_, alone_, Extreme(own_, scale)));
    for (const int64_t factor : {2, 8}) {
      // An index out of range would leave a GPU unusable until the daemon restarts.
      if (!version_.config->device.starts_with("cpu")) break;
      const Values larger = Enlarged(own_, factor);
      ABSL_ASSIGN_OR_RETURN(const PlainValues larger_inputs, ToPlain(larger));
      if (larger_inputs == probe_.inputs) break;
      ABSL_RETURN_IF_ERROR(CheckBeside(own_, alone_, larger));
    }
    const Values mild = Mild(own_);
    ABSL_ASSIGN_OR_RETURN(PlainValues mild_inputs, ToPlain(mild));
    if (mild_inputs != probe_.inputs) {
      const absl::StatusOr<Values> mild_alone =
          OutputsOf(prober_.Run(version_, replica_, {probe_.method, std::move(mild_inputs)}));
      ABSL_RETURN_IF_ERROR(mild_alone.ok() ? CheckBeside(mild, *mild_alone, Extreme(own_, kExtreme))
                                           : absl::OkStatus());
    }
    ABSL_RETURN_IF_ERROR(CheckInFullBatch(other));
    return !has_written_;
  }

 private:
  absl::StatusOr<Values> OutputsOf(RunResult result) {
    if (result.wrote_to_itself) {
      has_written_ = true;
      StopBatchingStatefulVersion(version_, verdicts_);
    }
    return std::move(result.outputs);
  }

  absl::StatusOr<std::vector<Values>> Together(const std::vector<const Values*>& requests) {
    const absl::StatusOr<Values> outputs =
        OutputsOf(prober_.Run(version_, replica_, probe_.method, requests));
    ABSL_RETURN_IF_ERROR(Annotate(outputs.status(), "it fails on a batch"));
    return SplitRows(version_.padding, *outputs, requests);
  }

  bool IsAsAlone(const Values& answer) const { return SameAnswers(alone_, answer, is_coarse_); }

  absl::Status RequireSame(bool is_same) const {
    if (is_same) return absl::OkStatus();
    return FailedPrecondition(
        length_ == 0 ? "its answers in a batch differ from its answers alone"
                     : "its answers in a padded batch differ from its answers alone; check that "
                       "it masks the padding, and that each output of that length has `trim`");
  }

  // Extreme neighbours reveal mixing between rows that is faint, or hidden by a step such as
  // argmax. A batch that the model refuses is harmless, as its requests are then run one by one.
  absl::Status CheckBeside(const Values& request, const Values& alone, const Values& neighbour) {
    const auto parts = Together({&neighbour, &request, &neighbour});
    return RequireSame(!parts.ok() || SameAnswers(alone, (*parts)[1], is_coarse_));
  }

  // The code may take another path for many rows.
  absl::Status CheckInFullBatch(const Values& other) {
    const int64_t count =
        std::min(version_.config->batching.max_size / RowsOf(own_), kMaxCheckedRequests);
    if (count <= 3) return absl::OkStatus();
    std::vector<const Values*> requests(count, &other);
    requests.back() = &own_;
    const auto parts = Together(requests);
    return RequireSame(!parts.ok() || IsAsAlone(parts->back()));
  }

  const Version& version_;
  BatchVerdicts& verdicts_;
  Prober& prober_;
  std::unique_ptr<Replica>& replica_;
  const Probe& probe_;
  const Values own_;
  const int64_t length_;
  const bool is_coarse_;
  Values alone_;  // the answer to `own_`
  bool has_written_ = false;
};

}  // namespace

absl::StatusOr<bool> CheckRowsAreIndependent(const Version& version, BatchVerdicts& verdicts,
                                             std::unique_ptr<Replica>& replica, const Probe& probe,
                                             Prober& prober) {
  if (const std::string& mixer = version.interface.signatures()[0].mixes_rows_by; !mixer.empty()) {
    return FailedPrecondition("its answers depend on ", mixer,
                              " over all rows, which in a batch are other requests' too");
  }
  ABSL_ASSIGN_OR_RETURN(Values own, FromPlain(probe.inputs));
  return RowCheck(version, verdicts, replica, probe, prober, std::move(own)).Run();
}

}  // namespace torchd
