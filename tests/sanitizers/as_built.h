// Comes before every file of a sanitizer's build. Abseil and Protocol Buffers change their layouts
// and poison memory when they see a sanitizer, and their libraries were built without one.
#pragma once

#include "absl/base/config.h"

#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER
