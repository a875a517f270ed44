#include "core/kernels/primitive.h"

#include <omp.h>

#include <array>
#include <memory>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"

#include "core/kernels/vectors.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

// Each takes some tens of kilobytes of code, and half a millisecond to make again.
constexpr size_t kMaxPrimitives = 1024;

constexpr std::array kArguments = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST,
                                   DNNL_ARG_SCRATCHPAD};

dnnl::stream& ThreadStream() {
  thread_local dnnl::stream stream(CpuEngine());
  return stream;
}

std::shared_ptr<const PackedWeights::Form> Reordered(const dnnl::memory::desc& from,
                                                     const at::Tensor& data,
                                                     const dnnl::memory::desc& to) {
  const NoScope no_scope;
  at::Tensor bytes = NewTensor({static_cast<int64_t>(to.get_size())}, at::kByte);
  dnnl::memory source(from, CpuEngine(), const_cast<void*>(data.const_data_ptr()));
  dnnl::memory target(to, CpuEngine(), bytes.mutable_data_ptr());
  dnnl::reorder(source, target).execute(ThreadStream(), source, target);
  return std::make_shared<const PackedWeights::Form>(to, std::move(bytes));
}

// One that takes the weights as they are packed, unless oneDNN has only its slow reference code for
// that.
dnnl::primitive_desc BestFor(const dnnl::memory::desc& layout, Primitive::Describe describe) {
  try {
    dnnl::primitive_desc as_packed = describe(layout);
    if (!absl::StartsWith(as_packed.impl_info_str(), "ref")) return as_packed;
  } catch (const dnnl::error& error) {
    if (error.status != dnnl_unimplemented) throw;
  }
  return describe({layout.get_dims(), layout.get_data_type(), dnnl::memory::format_tag::any});
}

}  // namespace

const dnnl::engine& CpuEngine() {
  static const absl::NoDestructor<dnnl::engine> engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

bool CpuHas(dnnl::cpu_isa instructions) {
  const auto bits = static_cast<unsigned>(instructions);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

bool CanFuse(Activation activation) { return activation != Activation::kRelu; }

dnnl::primitive_attr AttributesWith(Activation activation) {
  using enum dnnl::algorithm;
  dnnl::post_ops after;
  if (activation == Activation::kGelu) after.append_eltwise(eltwise_gelu_erf, 0, 0);
  if (activation == Activation::kGeluTanh) after.append_eltwise(eltwise_gelu_tanh, 0, 0);
  if (activation == Activation::kSilu) after.append_eltwise(eltwise_swish, 1, 0);
  if (activation == Activation::kTanh) after.append_eltwise(eltwise_tanh, 0, 0);
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(after);
  // Threads share the code, and so must bring their own scratch memory.
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

dnnl::memory::data_type DataTypeOf(at::ScalarType dtype) {
  using enum dnnl::memory::data_type;
  return dtype == at::kChar ? s8 : dtype == at::kBFloat16 ? bf16 : f32;
}

dnnl::memory::desc LayoutOf(const at::Tensor& tensor) {
  return {tensor.sizes().vec(), DataTypeOf(tensor.scalar_type()), tensor.strides().vec()};
}

void PackedWeights::Set(const at::Tensor& plain, const dnnl::memory::desc& layout) {
  form_ = Reordered(LayoutOf(plain), plain, layout);
}

std::shared_ptr<const PackedWeights::Form> PackedWeights::In(
    const dnnl::memory::desc& layout) const {
  std::shared_ptr<const Form> form = Current();
  if (form->layout == layout) return form;
  form = Reordered(form->layout, form->bytes, layout);
  form_ = form;
  return form;
}

Primitive& Primitive::Find(Key key, const PackedWeights& weights, Describe describe) {
  thread_local absl::flat_hash_map<Key, std::unique_ptr<Primitive>> known;
  key.push_back(omp_get_max_threads());
  if (const auto found = known.find(key); found != known.end()) return *found->second;
  std::unique_ptr<Primitive> made(new Primitive(BestFor(weights.Current()->layout, describe)));
  if (known.size() >= kMaxPrimitives) known.erase(known.begin());
  return *known.emplace(std::move(key), std::move(made)).first->second;
}

Primitive::Primitive(const dnnl::primitive_desc& description)
    : kernel_(description),
      scratch_bytes_(static_cast<int64_t>(description.scratchpad_desc().get_size())),
      weights_layout_(description.weights_desc()) {
  for (const int argument : kArguments) {
    const dnnl::memory& memory = memories_.emplace_back(
        description.query_md(dnnl::query::exec_arg_md, argument), CpuEngine(), nullptr);
    if (!memory.get_desc().is_zero()) arguments_.push_back({argument, memory.get()});
  }
}

void Primitive::Run(const void* input, const PackedWeights& weights, const void* bias,
                    void* output) {
  const at::Tensor scratch =
      scratch_bytes_ > 0 ? NewTensor({scratch_bytes_}, at::kByte) : at::Tensor();
  const std::shared_ptr<const PackedWeights::Form> factors = weights.In(weights_layout_);
  const std::array<const void*, kArguments.size()> data = {
      input, factors->bytes.const_data_ptr(), bias, output,
      scratch.defined() ? scratch.const_data_ptr() : nullptr};
  for (size_t i = 0; i < data.size(); ++i) {
    if (data[i] != nullptr) memories_[i].set_data_handle(const_cast<void*>(data[i]));
  }
  dnnl::error::wrap_c_api(
      dnnl_primitive_execute(kernel_.get(), ThreadStream().get(),
                             static_cast<int>(arguments_.size()), arguments_.data()),
      "a packed layer could not run");
}

}  // namespace torchd
