// A TorchScript module's parameters and buffers. Internal to core/module/script.
#pragma once

#include <vector>

#include "ATen/core/ivalue.h"

#include "core/module/state_layout.h"

namespace torchd {

std::vector<StateLayout::Entry> ScriptStateOf(const c10::ivalue::Object& module, bool recursive);

// As StateLayout's constructor; also finds why no checkpoint could reach the weights. May throw.
StateLayout LayOutScriptState(const c10::ivalue::Object& prototype, StateDict& own_weights);

}  // namespace torchd
