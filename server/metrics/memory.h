// Where the process's resident memory is. docs/memory.md says how each part is measured.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "core/serving/registry.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

// Sets malloc up. What is resident now will count as the program's. To be called once, before
// models load.
void MarkProgramMemory();

// Thread-safe.
v1::GetMemoryResponse MeasureMemory(const Registry& registry);

// The parts that add up to the resident memory, by name.
std::array<std::pair<const char*, int64_t>, 8> PartsOf(const v1::GetMemoryResponse& memory);

// Hands malloc's free pages to the system, if a change or a version has ended since the last call,
// or if they fill the memory limit's spare part. It takes malloc's locks, so it is not for a thread
// of low priority.
void ReturnFreedMemory(Registry& registry);

}  // namespace torchd
