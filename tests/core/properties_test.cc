// What must hold for any input, tried on seeded random ones. Each is checked against a plain model.
#include <algorithm>
#include <array>
#include <deque>
#include <optional>
#include <random>

#include "ATen/ops/arange.h"
#include "ATen/ops/empty.h"
#include "absl/strings/str_cat.h"

#include "core/checkpoint/tree.h"
#include "core/tensor/cloner.h"
#include "core/tensor/counters.h"
#include "core/tensor/scope.h"
#include "core/version/batching.h"
#include "core/version/padded.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

class PropertyTest : public testing::Test {
 protected:
  void ForEachSeed(const std::function<void()>& check) {
    for (unsigned seed = 0; seed < 300 && !HasFailure(); ++seed) {
      SCOPED_TRACE(absl::StrCat("seed ", seed));
      random_.emplace(seed);
      check();
    }
  }

  int64_t Below(size_t bound) { return static_cast<int64_t>((*random_)() % bound); }

  template <typename Items>
  auto& OneOf(Items& items) {
    return items[Below(items.size())];
  }

  at::Tensor Numbered(const std::vector<int64_t>& shape, at::ScalarType dtype = at::kFloat) {
    return at::arange(c10::multiply_integers(shape)).add(Below(100)).view(shape).to(dtype);
  }

  // Transposed, cut, strided or whole.
  at::Tensor ViewOf(at::Tensor tensor) {
    for (int64_t step = Below(3); step > 0 && tensor.dim() > 0; --step) {
      const int64_t dim = Below(tensor.dim());
      tensor =
          Below(2) == 0 ? tensor.transpose(0, dim) : tensor.slice(dim, Below(2), 9, 1 + Below(2));
    }
    return tensor;
  }

  at::Tensor AnyTensor() {
    static constexpr std::array kDTypes = {at::kBool,  at::kByte,   at::kChar,        at::kShort,
                                           at::kInt,   at::kLong,   at::kHalf,        at::kBFloat16,
                                           at::kFloat, at::kDouble, at::kComplexFloat};
    std::vector<int64_t> shape(Below(4));
    for (int64_t& size : shape) size = Below(5);
    return ViewOf(Numbered(shape, OneOf(kDTypes)));
  }

  std::string AnyText() {
    static constexpr std::array kPieces = {"a", ".", "0", "é", "\"", "\\", "\n", "__metadata__",
                                           "/"};
    std::string text;
    for (int64_t i = Below(3); i > 0; --i) text += OneOf(kPieces);
    return text;
  }

  Tree AnyTree(int depth, std::vector<at::Tensor>& tensors) {
    const int64_t type = depth == 0 ? 7 + Below(2) : Below(depth < 4 ? 9 : 7);
    if (type == 0) return {Below(1000) - 500};
    if (type == 1) return {static_cast<double>(Below(1000)) / 7};
    if (type == 2) return Below(2) == 0 ? Tree{AnyText()} : Tree{};
    if (type == 3 && !tensors.empty()) return {OneOf(tensors)};
    if (type < 7) return {tensors.emplace_back(AnyTensor())};
    Tree::List list;
    Tree::Dict dict;
    for (int64_t i = Below(5); i > 0; --i) {
      if (type == 7) {
        list.push_back(AnyTree(depth + 1, tensors));
      } else if (const std::string key = AnyText();
                 std::ranges::count(dict, key, &Tree::Member::key) == 0) {
        dict.push_back({key, AnyTree(depth + 1, tensors)});
      }
    }
    return type == 7 ? Tree{list} : Tree{dict};
  }

 private:
  std::optional<std::mt19937> random_;
};

template <typename T>
bool SameScalar(const Tree& a, const Tree& b) {
  return a.As<T>() == nullptr || *a.As<T>() == *b.As<T>();
}

void ExpectSame(const Tree& saved, const Tree& loaded) {
  ASSERT_EQ(saved.value.index(), loaded.value.index());
  EXPECT_TRUE(SameScalar<int64_t>(saved, loaded) && SameScalar<double>(saved, loaded) &&
              SameScalar<std::string>(saved, loaded));
  if (const auto* tensor = saved.As<at::Tensor>()) {
    ASSERT_EQ(tensor->dtype(), loaded.As<at::Tensor>()->dtype());
    EXPECT_TRUE(tensor->equal(*loaded.As<at::Tensor>()));
  }
  std::map<std::string, const Tree*> members;
  loaded.ForEachMember([&](const std::string& key, const Tree& member) { members[key] = &member; });
  saved.ForEachMember([&](const std::string& key, const Tree& member) {
    ASSERT_TRUE(members.contains(key)) << key;
    ExpectSame(member, *members.extract(key).mapped());
  });
  EXPECT_THAT(members, testing::IsEmpty());
}

TEST_F(PropertyTest, WhatIsSavedLoadsTheSame) {
  ForEachSeed([&] {
    std::vector<at::Tensor> tensors;
    const Tree tree = AnyTree(0, tensors);
    const Metadata metadata = {{AnyText(), AnyText()}};
    const absl::StatusOr<std::string> bytes = SaveTreeToBytes(tree, metadata);
    ASSERT_THAT(bytes, IsOk());
    const absl::StatusOr<LoadedTree> loaded = LoadTreeFromBytes(*bytes);
    ASSERT_THAT(loaded, IsOk());
    ExpectSame(tree, loaded->tree);
    EXPECT_EQ(loaded->metadata, metadata);
  });
}

TEST_F(PropertyTest, AWriteReachesExactlyTheViewsOfItsOwnClone) {
  ForEachSeed([&] {
    // The first generation is the source. A model is made of real copies.
    std::array bases = {Numbered({3, 4}), Numbered({2, 2, 3})};
    std::vector<size_t> base_of;
    std::array<std::vector<at::Tensor>, 3> clones;
    for (int64_t i = 1 + Below(5); i > 0; --i)
      clones[0].push_back(ViewOf(bases[base_of.emplace_back(Below(2))]));
    std::array<std::vector<at::Tensor>, 3> models;
    for (size_t generation = 0; generation < 3; ++generation) {
      const std::array copies = {bases[0].clone(), bases[1].clone()};
      TensorCloner cloner;
      for (size_t i = 0; i < base_of.size(); ++i) {
        const at::Tensor& view = clones[0][i];
        models[generation].push_back(
            copies[base_of[i]].as_strided(view.sizes(), view.strides(), view.storage_offset()));
        if (generation > 0) clones[generation].push_back(cloner.Clone(clones[generation - 1][i]));
      }
    }
    for (int write = 1; write < 6; ++write) {
      const int64_t generation = Below(3);
      const int64_t i = Below(base_of.size());
      clones[generation][i].add_(write);
      models[generation][i].add_(write);
      for (size_t each = 0; each < 3; ++each)
        EXPECT_TRUE(std::ranges::equal(clones[each], models[each], &at::Tensor::equal));
    }
  });
}

TEST_F(PropertyTest, WhatAScopeStillOwnsAtItsEndHasEscaped) {
  ForEachSeed([&] {
    struct Buffer {
      at::Tensor tensor;
      size_t owner;  // the depth of its scope; 0 for none
    };
    const int64_t live = ThreadScopeCounters().live();
    std::deque<Scope> scopes;
    std::vector<Buffer> buffers;
    for (int step = 0; step < 60 || !scopes.empty(); ++step) {
      const int64_t action = step < 60 ? Below(7) : 1;
      if (action == 0 || scopes.empty()) {
        scopes.emplace_back();
      } else if (action == 1) {
        size_t owned = 0;
        for (Buffer& buffer : buffers) {
          if (buffer.owner != scopes.size()) continue;
          owned += buffer.tensor.nbytes();
          buffer.owner = 0;
        }
        EXPECT_EQ(scopes.back().End().escaped_bytes, owned);
        scopes.pop_back();
      } else if (action < 4 || buffers.empty()) {
        buffers.push_back({at::empty({1 + Below(100)}), scopes.size()});
      } else if (action == 4) {
        buffers.erase(buffers.begin() + Below(buffers.size()));
      } else {
        Buffer& buffer = OneOf(buffers);
        const bool is_owned = buffer.owner == scopes.size();
        EXPECT_EQ(action == 5 ? scopes.back().Detach(buffer.tensor)
                              : scopes.back().MoveToOuter(buffer.tensor),
                  is_owned);
        if (is_owned) buffer.owner = action == 5 ? 0 : buffer.owner - 1;
      }
    }
    buffers.clear();
    EXPECT_EQ(ThreadScopeCounters().live(), live);
  });
}

TEST_F(PropertyTest, ABatchComesApartIntoTheRequestsThatMadeIt) {
  ForEachSeed([&] {
    const int64_t dim = 1 + Below(2);
    const bool pads = Below(3) > 0;
    Padding padding;
    if (pads) padding = {.inputs = {{"x", {dim, -1}}}, .outputs = {{"x", {dim}}}};
    std::vector<Values> requests(2 + Below(6));
    std::vector<const Values*> batch;
    for (Values& request : requests) {
      std::vector<int64_t> shape = {1 + Below(3), 3, 3};
      if (pads) shape[dim] = 1 + Below(6);
      request = {{"x", Numbered(shape)}, {"ids", Numbered({shape[0]}, at::kLong)}};
      batch.push_back(&request);
    }
    const std::vector<Values> parts = SplitRows(padding, JoinRows(padding, batch), batch).value();
    ASSERT_EQ(parts.size(), requests.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      EXPECT_TRUE(std::ranges::equal(parts[i], requests[i], [](const auto& part, const auto& sent) {
        return part.name == sent.name && part.tensor()->equal(*sent.tensor());
      }));
    }
  });
}

}  // namespace
}  // namespace torchd::test
