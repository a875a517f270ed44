#include "core/tensor/scope.h"

#include <utility>

#include "absl/log/absl_check.h"

#include "core/tensor/allocator.h"
#include "core/tensor/block.h"
#include "core/tensor/counters.h"
#include "core/tensor/ledger.h"

namespace torchd {
namespace {

thread_local Scope* innermost = nullptr;

Block* BlockOf(const at::TensorBase& tensor) {
  return tensor.has_storage() ? torchd::BlockOf(tensor.storage().data_ptr()) : nullptr;
}

// Returns whether an open scope owned the block.
bool Transfer(Block& block, Ledger* to) {
  if (to != nullptr) to->Add(block.size);
  Ledger* from = block.ledger.exchange(to);
  return from != nullptr && from->Remove(block.size);
}

}  // namespace

Scope::Scope(std::shared_ptr<EscapeAccount> account)
    : ledger_(new Ledger(std::move(account))),
      outer_ledger_(std::exchange(Ledger::Current(), ledger_)),
      previous_(std::exchange(innermost, this)) {
  InstallScopeAllocator();
}

Scope::~Scope() {
  if (ledger_ != nullptr) End();
}

bool Scope::Owns(const at::TensorBase& tensor) const {
  const Block* block = BlockOf(tensor);
  return block != nullptr && block->ledger == ledger_;
}

bool Scope::Attach(const at::TensorBase& tensor) {
  Block* block = BlockOf(tensor);
  if (block == nullptr) return false;
  for (Scope* scope = innermost; scope != nullptr; scope = scope->previous_) {
    scope->Drop(tensor.storage());
  }
  held_.push_back(tensor.storage());
  if (block->ledger != ledger_) {
    Transfer(*block, ledger_);
    CountScopeEvent(ScopeEvent::kAttached);
  }
  return true;
}

bool Scope::Detach(const at::TensorBase& tensor) {
  if (!Owns(tensor)) return false;
  DetachFromAnyScope(tensor.storage());
  return true;
}

bool Scope::MoveToOuter(const at::TensorBase& tensor) {
  if (outer_ledger_ == nullptr) return Detach(tensor);
  if (!Owns(tensor)) return false;
  Transfer(*BlockOf(tensor), outer_ledger_);
  if (Drop(tensor.storage())) previous_->held_.push_back(tensor.storage());
  return true;
}

ScopeUsage Scope::End() {
  ABSL_CHECK(innermost == this && Ledger::Current() == ledger_)
      << "scopes must end in reverse order";
  held_.clear();
  innermost = previous_;
  Ledger::Current() = outer_ledger_;
  return std::exchange(ledger_, nullptr)->Close();
}

bool Scope::Drop(const c10::Storage& storage) {
  return std::erase_if(held_, [&](const c10::Storage& held) { return held.is_alias_of(storage); }) >
         0;
}

NoScope::NoScope() : suspended_(std::exchange(Ledger::Current(), nullptr)) {}

NoScope::~NoScope() { Ledger::Current() = suspended_; }

void DetachFromAnyScope(const c10::Storage& storage) {
  Block* block = torchd::BlockOf(storage.data_ptr());
  if (block == nullptr) return;
  if (Transfer(*block, nullptr)) CountScopeEvent(ScopeEvent::kDetached);
  for (Scope* scope = innermost; scope != nullptr; scope = scope->previous_) scope->Drop(storage);
}

}  // namespace torchd
