// What must hold for a clone of any kind of module.
#pragma once

#include <malloc.h>

#include <map>
#include <string>

#include "ATen/core/Tensor.h"
#include "gmock/gmock.h"

#include "core/tensor/kind.h"

namespace torchd::test {

using Tensors = std::map<std::string, at::Tensor>;

// Also writes to the clone's tensors, which must not reach the source's.
inline void ExpectFaithful(const Tensors& source, const Tensors& clone) {
  ASSERT_EQ(source.size(), clone.size());
  Tensors before;
  for (const auto& [name, original] : source) {
    SCOPED_TRACE(name);
    const at::Tensor& copy = clone.at(name);
    EXPECT_TRUE(copy.equal(original));
    EXPECT_EQ(copy.requires_grad(), original.requires_grad());
    EXPECT_EQ(copy.dtype(), original.dtype());
    EXPECT_EQ(copy.strides(), original.strides());
    EXPECT_EQ(KindOf(copy).name(), KindOf(original).name());
    EXPECT_TRUE(copy.is_leaf());
    for (const auto& [other, tensor] : source) {
      EXPECT_EQ(copy.is_same(clone.at(other)), original.is_same(tensor)) << other;
      EXPECT_EQ(copy.is_alias_of(clone.at(other)), original.is_alias_of(tensor)) << other;
    }
    before[name] = original.detach().clone();
  }
  for (const auto& [name, copy] : clone) copy.detach().add_(1);
  for (const auto& [name, original] : source) EXPECT_TRUE(original.equal(before[name])) << name;
}

// Replaces `module` by its clone 1,000 times. What a clone's time depends on is all on the heap.
template <typename Module, typename Clone>
void ExpectNoGrowth(Module& module, const Clone& clone) {
  for (int i = 0; i < 10; ++i) module = clone(module);
  const size_t before = mallinfo2().uordblks;
  for (int i = 0; i < 1000; ++i) module = clone(module);
  EXPECT_LT(mallinfo2().uordblks, before + 32'000);  // malloc's smallest block, for each clone
}

}  // namespace torchd::test
