// Where the process's resident memory is. docs/reference/monitoring.md says how each part is
// measured.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "core/serving/registry.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

// Configures malloc, and counts the memory that is resident now as the program's. Call once, before
// models load.
void MarkProgramMemory();

// Thread-safe.
v1::GetMemoryResponse MeasureMemory(const Registry& registry);

// The parts that add up to the resident memory, by name.
std::array<std::pair<const char*, int64_t>, 8> PartsOf(const v1::GetMemoryResponse& memory);

// Returns malloc's free pages to the system, after Census::NoteFreed or when they exceed the memory
// budget's spare part. Takes malloc's locks, so do not call it from a low-priority thread.
void ReturnFreedMemory(Registry& registry);

}  // namespace torchd
