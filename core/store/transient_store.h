#pragma once

#include <memory>

#include "core/store/store.h"

namespace torchd {

// A store that starts empty and leaves nothing behind: its files are scratch blobs.
std::unique_ptr<Store> MakeTransientStore();

}  // namespace torchd
