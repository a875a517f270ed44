// oneDNN's compiled kernels, and weights in the layouts that they want. Internal to core/kernels.
// Everything here may throw.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "oneapi/dnnl/dnnl.hpp"

#include "core/kernels/layer.h"
#include "core/tensor/shared_buffers.h"

namespace torchd {

const dnnl::engine& CpuEngine();
bool CpuHas(dnnl::cpu_isa instructions);

// Attributes that fuse `activation` into a kernel. REQUIRES: it is not kRelu.
dnnl::primitive_attr AttributesWith(Activation activation);

// oneDNN's description of an F32, BF16 or I8 tensor, including its strides.
dnnl::memory::desc LayoutOf(const at::Tensor& tensor);
dnnl::memory::data_type DataTypeOf(at::ScalarType dtype);

// Thread-safe. The layout that a convolution needs depends on its input's size, so In() reorders
// the weights on demand. Only the most recent layout is kept.
class PackedWeights {
 public:
  struct Form {
    dnnl::memory::desc layout;
    SharedBuffer bytes;
  };

  void Set(const at::Tensor& plain, const dnnl::memory::desc& layout);

  std::shared_ptr<const Form> Current() const { return form_.load(); }
  std::shared_ptr<const Form> In(const dnnl::memory::desc& layout) const;

  void AddTo(Footprint& footprint) const { footprint.Add(*Current()->bytes); }

 private:
  mutable std::atomic<std::shared_ptr<const Form>> form_;
};

// A kernel for one shape, used by one thread. The number of cached shapes is bounded process-wide.
class Primitive {
 public:
  // Everything that a kernel depends on, except the thread count. Versions of a model share keys.
  using Key = absl::InlinedVector<int64_t, 20>;
  using Describe = absl::FunctionRef<dnnl::primitive_desc(const dnnl::memory::desc& weights)>;

  // The calling thread's kernel for `key`. Calls `describe` to create it on a cache miss.
  static std::shared_ptr<Primitive> Find(Key key, const PackedWeights& weights, Describe describe);

  // `bias` may be null.
  void Run(const void* input, const PackedWeights& weights, const void* bias, void* output);

 private:
  explicit Primitive(const dnnl::primitive_desc& description);

  dnnl::primitive kernel_;
  std::vector<dnnl::memory> memories_;
  std::vector<dnnl_exec_arg_t> arguments_;
  int64_t scratch_bytes_;
  dnnl::memory::desc weights_layout_;
};

}  // namespace torchd
