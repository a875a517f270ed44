// Where the copy goes when a lazily cloned storage is first written.
#pragma once

#include "c10/core/StorageImpl.h"

namespace torchd {

// Makes the copy belong to no scope, and lie on the storage's own device. Call it whenever
// `storage` is given new data, which may or may not be shared.
void RedirectCopyOnWrite(c10::StorageImpl& storage);

}  // namespace torchd
