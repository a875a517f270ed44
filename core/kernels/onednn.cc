// BF16 products by oneDNN.
#include <omp.h>

#include <algorithm>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "oneapi/dnnl/dnnl.hpp"

#include "core/kernels/cpu.h"
#include "core/kernels/operators.h"
#include "core/kernels/rows.h"
#include "core/kernels/tensors.h"
#include "core/kernels/weights.h"

namespace torchd {
namespace {

// oneDNN compiles a kernel for each number of rows, so rows are padded to whole tiles of AMX, and
// multiplied in chunks.
constexpr int64_t kTileRows = 16;
constexpr int64_t kChunkRows = 256;

const dnnl::engine& CpuEngine() {
  static const absl::NoDestructor<dnnl::engine> engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

dnnl::stream& ThreadStream() {
  thread_local dnnl::stream stream(CpuEngine());
  return stream;
}

dnnl::memory MemoryAt(const void* data, const dnnl::memory::desc& layout) {
  return {layout, CpuEngine(), const_cast<void*>(data)};
}

class OneDnnWeights final : public Weights {
 public:
  explicit OneDnnWeights(const at::Tensor& weight)
      : outputs_(weight.size(0)),
        inputs_(weight.size(2)),
        padding_(WordsFor(inputs_, simd::Arithmetic::kBf16)),
        words_(weight.size(1) * std::ssize(padding_)),
        layout_({2 * words_, outputs_}, kBf16, dnnl::memory::format_tag::any) {
    const at::Tensor dense = Contiguous(weight.flatten(0, 1));
    simd::Windows rows{.across = {.inputs = dense.size(0), .input_step = inputs_}};
    const at::Tensor plain = Narrowed(FloatsOf(dense), rows, inputs_, simd::Arithmetic::kBf16);
    layout_ = Describe(kChunkRows).weights_desc();
    packed_ =
        NewPackedBuffer(at::divup(static_cast<int64_t>(layout_.get_size()), 4), [&](float* packed) {
          dnnl::memory from =
              MemoryAt(FloatsOf(plain), {layout_.get_dims(), kBf16, dnnl::memory::format_tag::ba});
          dnnl::memory to = MemoryAt(packed, layout_);
          dnnl::reorder(from, to).execute(ThreadStream(), from, to);
        });
  }

  void Multiply(const float* input, const simd::Windows& given,
                const simd::Output& output) const override {
    simd::Windows windows = given;
    const at::Tensor narrowed = Narrowed(input, windows, inputs_, simd::Arithmetic::kBf16);
    const int64_t total = RowCount(windows);
    const int64_t depth = std::ssize(padding_);
    Band band;
    for (int64_t start = 0; start < total; start += kChunkRows) {
      const int64_t rows = std::min(kChunkRows, total - start);
      const int64_t padded = at::divup(rows, kTileRows) * kTileRows;
      const at::Tensor memory = NewTensor({padded * (words_ + outputs_)});
      const simd::Rows<float> gathered{memory.mutable_data_ptr<float>(), words_};
      const simd::Rows<float> sums{gathered[padded], outputs_};
      band.Locate(FloatsOf(narrowed), windows, padding_.data(), start, rows);
      InParallel(rows, words_, kParallelGrain, [&](int64_t first, int64_t end) {
        for (int64_t row = first; row < end; ++row) {
          for (int64_t tap = 0; tap * depth < words_; ++tap)
            std::copy_n(band.inputs[(tap * rows) + row], depth, gathered[row] + (tap * depth));
        }
      });
      std::fill(gathered[rows], gathered[padded], 0.F);
      MultiplyRows(gathered.data, padded, sums.data);
      InParallel(rows, outputs_, kParallelGrain, [&](int64_t first, int64_t end) {
        for (int64_t row = first; row < end; ++row)
          Simd().finish({sums[row]}, 1, outputs_, output.From(band.places[row], 0), 0);
      });
    }
  }

 private:
  static constexpr auto kBf16 = dnnl::memory::data_type::bf16;

  struct Kernel {
    dnnl::matmul::primitive_desc description;
    dnnl::matmul code;
  };

  dnnl::matmul::primitive_desc Describe(int64_t rows) const {
    constexpr auto kByRow = dnnl::memory::format_tag::ab;
    dnnl::primitive_attr attributes;
    // Threads share the compiled code, so each call must supply its own scratch memory.
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    dnnl::matmul::primitive_desc description(
        CpuEngine(), {{rows, 2 * words_}, kBf16, kByRow}, layout_,
        {{rows, outputs_}, dnnl::memory::data_type::f32, kByRow}, attributes);
    TORCH_CHECK(!absl::StrContains(description.impl_info_str(), "ref"),
                "oneDNN has only slow reference code for a layer in bf16");
    return description;
  }

  Kernel KernelFor(int64_t rows) const {
    const absl::MutexLock lock(mutex_);
    Kernel& kernel = kernels_[{rows, omp_get_max_threads()}];
    if (!kernel.code) {
      kernel.description = Describe(rows);
      kernel.code = dnnl::matmul(kernel.description);
    }
    return kernel;
  }

  void MultiplyRows(const float* gathered, int64_t rows, float* sums) const {
    const auto [description, code] = KernelFor(rows);
    const dnnl::memory::desc scratch_layout = description.scratchpad_desc();
    const at::Tensor scratch =
        NewTensor({static_cast<int64_t>(scratch_layout.get_size())}, at::kByte);
    code.execute(ThreadStream(),
                 {{DNNL_ARG_SRC, MemoryAt(gathered, description.src_desc())},
                  {DNNL_ARG_WEIGHTS, MemoryAt(packed_->data(), layout_)},
                  {DNNL_ARG_DST, MemoryAt(sums, description.dst_desc())},
                  {DNNL_ARG_SCRATCHPAD, MemoryAt(scratch.const_data_ptr(), scratch_layout)}});
  }

  const int64_t outputs_;
  const int64_t inputs_;
  const std::vector<float> padding_;
  const int64_t words_;  // of one row, over all its taps
  dnnl::memory::desc layout_;
  mutable absl::Mutex mutex_;
  // By rows and threads.
  mutable absl::flat_hash_map<std::pair<int64_t, int>, Kernel> kernels_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<const Weights> PackForOneDnn(const at::Tensor& weight) {
  return std::make_unique<OneDnnWeights>(weight);
}

}  // namespace torchd
