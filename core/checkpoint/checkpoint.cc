#include "core/checkpoint/checkpoint.h"

#include <algorithm>
#include <memory>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/format/floats.h"
#include "core/tensor/cloner.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

class TensorSource final : public ByteSource {
 public:
  explicit TensorSource(at::Tensor dense) : dense_(std::move(dense)) {}

  uint64_t size() const override { return dense_.nbytes(); }

  absl::Status ReadAt(uint64_t offset, std::span<char> out) const override {
    ABSL_RETURN_IF_ERROR(CheckRange(*this, offset, out.size()));
    BytesOf(dense_).copy(out.data(), out.size(), offset);
    return absl::OkStatus();
  }

 private:
  const at::Tensor dense_;
};

class ConvertedSource final : public ByteSource {
 public:
  ConvertedSource(const StoredTensor& from, DType to)
      : data_(from.data), from_(from.type.dtype), to_(to) {}

  uint64_t size() const override { return data_->size() * BitWidth(to_) / BitWidth(from_); }

  absl::Status ReadAt(uint64_t offset, std::span<char> out) const override {
    ABSL_RETURN_IF_ERROR(CheckRange(*this, offset, out.size()));
    const uint64_t width = BitWidth(to_) / 8;
    while (!out.empty()) {
      const uint64_t skipped = offset % width;
      const size_t count = std::min(out.size(), kChunkSize);
      ABSL_ASSIGN_OR_RETURN(const at::Tensor converted,
                            Convert(offset / width, (skipped + count + width - 1) / width));
      BytesOf(converted).copy(out.data(), count, skipped);
      offset += count;
      out = out.subspan(count);
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<at::Tensor> Convert(uint64_t first, uint64_t count) const {
    ABSL_ASSIGN_OR_RETURN(
        const at::Tensor from,
        ReadElements(from_, *data_, static_cast<int64_t>(first), static_cast<int64_t>(count)));
    return CatchErrors([&]() -> absl::StatusOr<at::Tensor> {
      at::Tensor to = from.to(ToScalarType(to_));
      if (ScanFiniteness(to_, BytesOf(to)) == Finiteness::kFinite) return to;
      const at::Tensor lost = from.masked_select(to.isinf().logical_and(from.isfinite()));
      if (lost.numel() == 0) return to;
      return InvalidArgument("its value ", lost[0].item<double>(), " overflows ", Name(to_));
    });
  }

  const SharedBytes data_;
  const DType from_;
  const DType to_;
};

absl::Status ForTensor(const absl::Status& status, std::string_view name) {
  return Annotate(status, absl::StrCat("tensor ", Quote(name)));
}

absl::StatusOr<Kind> FindKind(const KindHierarchy* kinds, const std::string& name) {
  if (kinds != nullptr) return kinds->Find(name);
  if (name.empty()) return Kind();
  ABSL_ASSIGN_OR_RETURN(const KindHierarchy alone, KindHierarchy::Create({{name, {}}}));
  return alone.Find(name);
}

}  // namespace

absl::StatusOr<Contents> ContentsOf(const NamedTensors& tensors) {
  const NoScope no_scope;
  Contents contents;
  absl::flat_hash_map<const c10::StorageImpl*, std::vector<size_t>> on_storage;
  for (const auto& [name, tensor] : tensors) {
    const absl::Status added = CatchErrors([&]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(TensorType type, TypeOf(tensor));
      std::vector<size_t>& earlier = on_storage[tensor.storage().unsafeGetStorageImpl()];
      const auto tied = std::ranges::find_if(
          earlier, [&](size_t index) { return SameLayout(tensors[index].second, tensor); });
      SharedBytes data = tied != earlier.end()
                             ? contents.tensors[*tied].data
                             : std::make_shared<TensorSource>(Dense(tensor.detach()));
      earlier.push_back(contents.tensors.size());
      contents.tensors.push_back({name, std::move(type), std::move(data),
                                  std::string(KindOf(tensor).name()), tensor.requires_grad()});
      return absl::OkStatus();
    });
    ABSL_RETURN_IF_ERROR(ForTensor(added, name));
  }
  return contents;
}

absl::StatusOr<Contents> ContentsOf(const StateDict& tensors) {
  return ContentsOf(NamedTensors(tensors.begin(), tensors.end()));
}

absl::StatusOr<NamedTensors> ReadTensors(const Contents& contents, const KindHierarchy* kinds,
                                         c10::Device device) {
  const NoScope no_scope;
  absl::flat_hash_map<const ByteSource*, at::Tensor> values;
  absl::flat_hash_map<std::tuple<const ByteSource*, std::string, bool>, at::Tensor> handles;
  NamedTensors tensors;
  for (const StoredTensor& stored : contents.tensors) {
    at::Tensor& handle = handles[{stored.data.get(), stored.kind, stored.requires_grad}];
    const absl::Status read = CatchErrors([&]() -> absl::Status {
      if (handle.defined()) return absl::OkStatus();
      at::Tensor& value = values[stored.data.get()];
      if (!value.defined()) {
        ABSL_ASSIGN_OR_RETURN(value, MakeTensor(stored.type, [&](std::span<char> bytes) {
                                return stored.data->ReadAt(0, bytes);
                              }));
        value = value.to(device);
      }
      handle = ViewLike(value, value.storage());
      if (stored.requires_grad && (value.is_floating_point() || value.is_complex()))
        handle.set_requires_grad(true);
      ABSL_ASSIGN_OR_RETURN(Kind kind, FindKind(kinds, stored.kind));
      SetKind(handle, std::move(kind));
      return absl::OkStatus();
    });
    ABSL_RETURN_IF_ERROR(ForTensor(read, stored.name));
    tensors.emplace_back(stored.name, handle);
  }
  return tensors;
}

StoredTensor Converted(StoredTensor tensor, DType dtype) {
  if (tensor.type.dtype != dtype) tensor.data = std::make_shared<ConvertedSource>(tensor, dtype);
  tensor.type.dtype = dtype;
  return tensor;
}

absl::StatusOr<at::Tensor> ReadElements(DType dtype, const ByteSource& data, int64_t first,
                                        int64_t count) {
  return MakeTensor({dtype, {count}}, [&](std::span<char> bytes) {
    return data.ReadAt(first * BitWidth(dtype) / 8, bytes);
  });
}

}  // namespace torchd
