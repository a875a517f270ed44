#include "absl/log/globals.h"
#include "gmock/gmock.h"

#include "core/tensor/allocator.h"

int main(int argc, char** argv) {
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kError);
  torchd::InstallScopeAllocator();
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
