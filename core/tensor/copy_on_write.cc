#include "core/tensor/copy_on_write.h"

#include "absl/base/no_destructor.h"
#include "absl/container/node_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "c10/core/DeviceGuard.h"
#include "c10/core/impl/COW.h"

#include "core/tensor/scope.h"

namespace torchd {

#if __has_include("c10/core/StorageMaterializer.h")

void RedirectCopyOnWrite(c10::StorageImpl& storage) {
  storage.clear_materializer();
  if (!c10::impl::cow::is_cow_data_ptr(storage._mutable_data_ptr_no_checks())) return;
  storage.set_materializer([](c10::StorageImpl* written) {
    const c10::DeviceGuard on_device(written->device());
    const NoScope no_scope;
    c10::impl::cow::materialize_cow(written);
  });
}

#else  // LibTorch 2.11 has no such hook, but makes the copy with the storage's allocator.

namespace {

// Unlike the hook, this also takes a later resize of the storage out of the scope.
class UnscopedAllocator final : public c10::Allocator {
 public:
  explicit UnscopedAllocator(c10::Device device) : device_(device) {}

  c10::DataPtr allocate(size_t size) override {
    const c10::DeviceGuard on_device(device_);
    const NoScope no_scope;
    return c10::GetAllocator(device_.type())->allocate(size);
  }

  void copy_data(void* to, const void* from, size_t count) const override {
    const c10::DeviceGuard on_device(device_);
    c10::GetAllocator(device_.type())->copy_data(to, from, count);
  }

 private:
  const c10::Device device_;
};

}  // namespace

void RedirectCopyOnWrite(c10::StorageImpl& storage) {
  if (!c10::impl::cow::is_cow_data_ptr(storage._mutable_data_ptr_no_checks())) return;
  static absl::NoDestructor<absl::Mutex> mutex;
  static absl::NoDestructor<
      absl::node_hash_map<c10::Device, UnscopedAllocator, std::hash<c10::Device> > >
      allocators;
  const absl::MutexLock lock(*mutex);
  storage.set_allocator(&allocators->try_emplace(storage.device(), storage.device()).first->second);
}

#endif

}  // namespace torchd
