#include "core/kernels/primitive.h"

#include <omp.h>

#include <array>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/linked_hash_set.h"
#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"

#include "core/kernels/kernel_cache.h"
#include "core/kernels/vectors.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

// A kernel takes tens of kilobytes of code, and half a millisecond to recompile.
constexpr size_t kMaxPrimitives = 1024;

constexpr std::array kArguments = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST,
                                   DNNL_ARG_SCRATCHPAD};

// Other threads take the lock only to evict a kernel.
struct ThreadCache {
  absl::Mutex mutex;
  absl::flat_hash_map<Primitive::Key, std::shared_ptr<Primitive>> known ABSL_GUARDED_BY(mutex);
};

// Threads share a kernel's code, so it is freed only once all of them have dropped it.
class Caches {
 public:
  std::shared_ptr<ThreadCache> AddThread() {
    const absl::MutexLock lock(mutex_);
    std::erase_if(threads_, [](const auto& thread) { return thread.expired(); });
    auto cache = std::make_shared<ThreadCache>();
    threads_.push_back(cache);
    return cache;
  }

  void Keep(ThreadCache& cache, const Primitive::Key& key,
            const std::shared_ptr<Primitive>& kernel) {
    const absl::MutexLock lock(mutex_);
    keys_.insert(key);
    if (keys_.size() > kMaxPrimitives) DropOldest();
    const absl::MutexLock own(cache.mutex);
    cache.known.emplace(key, kernel);
  }

  bool Clear() {
    const absl::MutexLock lock(mutex_);
    const bool had_any = !keys_.empty();
    while (!keys_.empty()) DropOldest();
    return had_any;
  }

 private:
  void DropOldest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const std::weak_ptr<ThreadCache>& thread : threads_) {
      if (const std::shared_ptr<ThreadCache> cache = thread.lock()) {
        const absl::MutexLock lock(cache->mutex);
        cache->known.erase(keys_.front());
      }
    }
    keys_.pop_front();
  }

  absl::Mutex mutex_;
  std::vector<std::weak_ptr<ThreadCache>> threads_ ABSL_GUARDED_BY(mutex_);
  absl::linked_hash_set<Primitive::Key> keys_ ABSL_GUARDED_BY(mutex_);  // oldest first
};

Caches& TheCaches() {
  static absl::NoDestructor<Caches> caches;
  return *caches;
}

dnnl::stream& ThreadStream() {
  thread_local dnnl::stream stream(CpuEngine());
  return stream;
}

std::shared_ptr<const PackedWeights::Form> Reordered(const dnnl::memory::desc& from,
                                                     const void* data,
                                                     const dnnl::memory::desc& to) {
  const NoScope no_scope;
  const at::Tensor bytes = NewTensor({static_cast<int64_t>(to.get_size())}, at::kByte);
  dnnl::memory source(from, CpuEngine(), const_cast<void*>(data));
  dnnl::memory target(to, CpuEngine(), bytes.mutable_data_ptr());
  dnnl::reorder(source, target).execute(ThreadStream(), source, target);
  return std::make_shared<const PackedWeights::Form>(to, Deduplicated(bytes.storage()));
}

// Prefers a kernel that takes the weights in their current `layout`, unless oneDNN has only its
// slow reference code for that layout.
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

dnnl::primitive_attr AttributesWith(Activation activation) {
  using enum dnnl::algorithm;
  dnnl::post_ops after;
  if (activation == Activation::kGelu) after.append_eltwise(eltwise_gelu_erf, 0, 0);
  if (activation == Activation::kGeluTanh) after.append_eltwise(eltwise_gelu_tanh, 0, 0);
  if (activation == Activation::kSilu) after.append_eltwise(eltwise_swish, 1, 0);
  if (activation == Activation::kQuickGelu)
    after.append_eltwise(eltwise_swish, kQuickGeluFactor, 0);
  if (activation == Activation::kTanh) after.append_eltwise(eltwise_tanh, 0, 0);
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(after);
  // Threads share the compiled code, so each call must supply its own scratch memory.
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
  form_ = Reordered(LayoutOf(plain), plain.const_data_ptr(), layout);
}

std::shared_ptr<const PackedWeights::Form> PackedWeights::In(
    const dnnl::memory::desc& layout) const {
  std::shared_ptr<const Form> form = Current();
  if (form->layout == layout) return form;
  form = Reordered(form->layout, form->bytes->data(), layout);
  form_ = form;
  return form;
}

bool ForgetKernels() {
  const bool had_any = TheCaches().Clear();
  static const int capacity = dnnl::get_primitive_cache_capacity();
  dnnl::set_primitive_cache_capacity(0);
  dnnl::set_primitive_cache_capacity(capacity);
  return had_any;
}

std::shared_ptr<Primitive> Primitive::Find(Key key, const PackedWeights& weights,
                                           Describe describe) {
  thread_local const std::shared_ptr<ThreadCache> own = TheCaches().AddThread();
  key.push_back(omp_get_max_threads());
  {
    const absl::MutexLock lock(own->mutex);
    if (const auto found = own->known.find(key); found != own->known.end()) return found->second;
  }
  std::shared_ptr<Primitive> made(new Primitive(BestFor(weights.Current()->layout, describe)));
  TheCaches().Keep(*own, key, made);
  return made;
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
      input, factors->bytes->data(), bias, output,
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
