// Adapters' low-rank terms, which are added beside packed linear layers that they share.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "core/kernels/layer.h"

namespace torchd {

// Adds `scale * input * down' * up'` to some of a layer's outputs, before its epilogue.
struct LowRankTerm {
  at::Tensor down;  // rank by inputs; both are F32 and contiguous
  at::Tensor up;    // outputs by rank
  float scale = 1;
  int64_t first_output = 0;
};

using LowRankTerms = absl::flat_hash_map<const PackedLayer*, std::vector<LowRankTerm>>;

// While this object lives, the layers that its thread runs give each request its own terms.
class Adaptation {
 public:
  struct Request {
    const LowRankTerms* terms = nullptr;
    int64_t rows = 0;
    int64_t length = 0;  // of each row, before padding
  };

  // REQUIRES: the thread has no other, and `requests` outlive it. If their terms differ, every
  // layer gets the requests in order: as equally many vectors for each row, or one for each
  // position.
  explicit Adaptation(std::span<const Request> requests);
  Adaptation(const Adaptation&) = delete;
  Adaptation& operator=(const Adaptation&) = delete;
  ~Adaptation();

  // For layers. `input` and `output` are F32 and contiguous. AddTerms may throw.
  static bool Changes(const PackedLayer& layer);
  static void AddTerms(const PackedLayer& layer, const at::Tensor& input, const at::Tensor& output);
};

}  // namespace torchd
