#include "gmock/gmock.h"

#include "core/tensor/allocator.h"

int main(int argc, char** argv) {
  torchd::InstallScopeAllocator();
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
