#include "core/tensor/allocator.h"

#include "absl/base/no_destructor.h"
#include "c10/core/CPUAllocator.h"
#include "c10/util/Exception.h"

#include "core/base/text.h"
#include "core/tensor/block.h"
#include "core/tensor/buffer_pool.h"
#include "core/tensor/counters.h"
#include "core/tensor/ledger.h"
#include "core/tensor/run_guard.h"

namespace torchd {
namespace {

void Dispose(void* data) {
  if (data == nullptr) return;
  Block* block = Block::OfData(data);
  Ledger* ledger = block->ledger.load(std::memory_order_relaxed);
  const bool in_scope = ledger != nullptr && ledger->Remove(block->size);
  CountScopeEvent(in_scope ? ScopeEvent::kDisposedInScope : ScopeEvent::kDisposedOutsideScope);
  CountTensorBytes(-static_cast<int64_t>(block->size));
  if (BufferPool* pool = BufferPool::Current()) {
    pool->Give(block);
  } else {
    BufferPool::SendHome(block);
  }
}

void* Create(size_t size) {
  Ledger* ledger = Ledger::Current();
  if (ledger != nullptr) {
    RunGuard::BeforeAllocating(size, ledger->bytes() + size);
  } else {
    RunGuard::BeforeAllocatingOutsideScope(size);
  }
  BufferPool* const pool = BufferPool::Current();
  const bool is_pooled = pool != nullptr && (ledger != nullptr || pool->serves_all());
  Block* block = is_pooled ? pool->Take(size) : Block::Allocate(size);
  if (block == nullptr) {
    // TorchScript rethrows this as a plain runtime_error, and oneDNN can swallow it.
    if (ledger != nullptr) ledger->NoteFailedAllocation(size);
    C10_THROW_ERROR(OutOfMemoryError, "out of memory allocating " + HumanBytes(size));
  }
  block->size = size;
  CountTensorBytes(static_cast<int64_t>(size));
  block->ledger.store(ledger, std::memory_order_relaxed);
  if (ledger != nullptr) ledger->Add(size);
  CountScopeEvent(ledger != nullptr ? ScopeEvent::kCreatedInScope
                                    : ScopeEvent::kCreatedOutsideScope);
  return block->data();
}

class ScopeAllocator final : public c10::Allocator {
 public:
  ScopeAllocator() { c10::SetCPUAllocator(this, /*priority=*/1); }

  c10::DataPtr allocate(size_t size) override {
    void* data = size == 0 ? nullptr : Create(size);
    return {data, data, Dispose, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return Dispose; }

  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
};

}  // namespace

void InstallScopeAllocator() { static const absl::NoDestructor<ScopeAllocator> allocator; }

Block* BlockOf(const c10::DataPtr& data) {
  if (data.get_deleter() != Dispose || data.get_context() == nullptr) return nullptr;
  return Block::OfData(data.get_context());
}

}  // namespace torchd
