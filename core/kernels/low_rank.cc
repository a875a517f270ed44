#include "core/kernels/low_rank.h"

#include <algorithm>
#include <dnnl.hpp>
#include <stdexcept>

#include "core/kernels/tensors.h"

namespace torchd {
namespace {

thread_local std::span<const Adaptation::Request> adapted_requests;

void AddTerm(const LowRankTerm& term, int64_t vectors, const float* in, float* out,
             int64_t out_stride) {
  const int64_t rank = term.down.size(0);
  const int64_t inputs = term.down.size(1);
  const at::Tensor narrow = NewTensor({vectors, rank});
  auto* const between = narrow.mutable_data_ptr<float>();
  const auto check = [](dnnl_status_t status) {
    dnnl::error::wrap_c_api(status, "an adapter's layer could not run");
  };
  check(dnnl_sgemm('N', 'T', vectors, rank, inputs, 1, in, inputs,
                   term.down.const_data_ptr<float>(), inputs, 0, between, rank));
  check(dnnl_sgemm('N', 'T', vectors, term.up.size(0), rank, term.scale, between, rank,
                   term.up.const_data_ptr<float>(), rank, 1, out + term.first_output, out_stride));
}

// How many of a layer's `total` input vectors belong to `request`.
int64_t VectorsOf(const Adaptation::Request& request, int64_t total) {
  if (adapted_requests.size() == 1) return total;
  int64_t rows = 0;
  int64_t positions = 0;
  for (const Adaptation::Request& each : adapted_requests) {
    rows += each.rows;
    positions += each.rows * each.length;
  }
  if (total == positions) return request.rows * request.length;
  if (total % rows == 0) return request.rows * (total / rows);
  throw std::logic_error("a layer's input cannot be divided among the requests of its batch");
}

}  // namespace

Adaptation::Adaptation(std::span<const Request> requests) {
  const bool are_alike = std::ranges::all_of(
      requests, [&](const Request& request) { return request.terms == requests[0].terms; });
  adapted_requests = are_alike ? requests.first(1) : requests;
}

Adaptation::~Adaptation() { adapted_requests = {}; }

bool Adaptation::Changes(const PackedLayer& layer) {
  return std::ranges::any_of(
      adapted_requests, [&](const Request& request) { return request.terms->contains(&layer); });
}

void Adaptation::AddTerms(const PackedLayer& layer, const at::Tensor& input,
                          const at::Tensor& output) {
  const auto* in = input.const_data_ptr<float>();
  auto* out = output.mutable_data_ptr<float>();
  for (const Request& request : adapted_requests) {
    const int64_t vectors = VectorsOf(request, input.numel() / input.size(-1));
    if (const auto found = request.terms->find(&layer); found != request.terms->end()) {
      for (const LowRankTerm& term : found->second)
        AddTerm(term, vectors, in, out, output.size(-1));
    }
    in += vectors * input.size(-1);
    out += vectors * output.size(-1);
  }
}

}  // namespace torchd
