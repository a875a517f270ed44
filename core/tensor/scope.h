// Scopes own the CPU tensor buffers made during a piece of work.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include "ATen/core/TensorBase.h"

namespace torchd {

class Ledger;

// Bytes that escaped from scopes and are still alive.
struct EscapeAccount {
  std::atomic<size_t> live_bytes = 0;
};

struct ScopeUsage {
  size_t peak_bytes = 0;
  size_t escaped_bytes = 0;
  size_t failed_allocation_bytes = 0;  // the size of an allocation that the system refused
};

// Owns every buffer that its thread creates while it is the innermost scope. Ownership is only
// accounting: a buffer lives as long as any tensor refers to it, so nothing dangles. A buffer that
// is still owned and alive when the scope ends has "escaped".
//
// Scopes nest, and end in reverse order on the thread that made them. Not thread-safe; the tensors
// may be used and freed anywhere.
class Scope {
 public:
  explicit Scope(std::shared_ptr<EscapeAccount> account = nullptr);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

  bool Owns(const at::TensorBase& tensor) const;

  // Takes ownership of the buffer, and keeps it alive until this scope ends. Returns false for a
  // buffer that scopes cannot own: empty, copy-on-write, another allocator's, or not on the CPU.
  bool Attach(const at::TensorBase& tensor);

  // Gives up ownership of the buffer. Returns false if this scope does not own it.
  bool Detach(const at::TensorBase& tensor);

  // Hands the buffer to the enclosing scope, or detaches it if there is none. Returns false if this
  // scope does not own it.
  bool MoveToOuter(const at::TensorBase& tensor);

  // Ends the scope early. REQUIRES: no other call follows.
  ScopeUsage End();

 private:
  friend void DetachFromAnyScope(const c10::Storage& storage);

  // Stops keeping `storage` alive; returns whether it did.
  bool Drop(const c10::Storage& storage);

  Ledger* ledger_;
  Ledger* const outer_ledger_;  // null inside NoScope
  Scope* const previous_;
  std::vector<c10::Storage> held_;
};

// While it exists, the thread's new buffers belong to no scope.
class NoScope {
 public:
  NoScope();
  NoScope(const NoScope&) = delete;
  NoScope& operator=(const NoScope&) = delete;
  ~NoScope();

 private:
  Ledger* const suspended_;
};

// Detaches the buffer from whichever scope owns it. Modules do this to their state.
void DetachFromAnyScope(const c10::Storage& storage);

}  // namespace torchd
