// Every version that is in memory, whether or not it still answers.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"

#include "core/dispatch/live_version.h"
#include "core/tensor/counters.h"

namespace torchd {

struct VersionMemory {
  std::string model;
  int64_t number = 0;
  std::string device = "cpu";
  int64_t weight_bytes = 0;  // while it is being read, the tensors so far
  int64_t added_bytes = 0;   // those that no earlier version of the model has
  int64_t open_streams = 0;
  int64_t stream_bytes = 0;
  bool is_loading = true;
};

struct MemoryInUse {
  // In order of model and number. A version that is in memory twice is listed once.
  std::vector<VersionMemory> versions;
  int64_t weight_bytes = 0;  // of all versions on the CPU, with what they share counted once
};

// Thread-safe.
class Census {
  struct Entry {
    std::string model;
    int64_t number;
    ByteMeter reading;
    const LiveVersion* version = nullptr;
    int64_t weight_bytes = 0;
  };

 public:
  using Ticket = std::list<Entry>::iterator;

  // To be called by the thread that is about to read the version.
  Ticket Add(const std::string& model, int64_t number);

  // REQUIRES: `version` is prepared, and outlives the ticket.
  void Complete(Ticket ticket, const LiveVersion& version);
  void Remove(Ticket ticket);

  MemoryInUse Take() const;

  // Notes that a change has finished or a version was freed, so malloc may have pages to release.
  void NoteFreed() { has_freed_ = true; }
  bool TakeFreed() { return has_freed_.exchange(false); }

  // The front ends maintain these.
  std::atomic<int64_t> open_uploads = 0;
  std::atomic<int64_t> upload_bytes = 0;

 private:
  std::atomic<bool> has_freed_ = false;
  mutable absl::Mutex mutex_;
  std::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
