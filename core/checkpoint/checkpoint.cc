#include "core/checkpoint/checkpoint.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/checkpoint/annotations.h"
#include "core/format/text.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"
#include "core/tensor/kind.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

class SafetensorsSource final : public ByteSource {
 public:
  SafetensorsSource(std::string header, std::vector<at::Tensor> dense_tensors)
      : header_(std::move(header)), tensors_(std::move(dense_tensors)) {
    pieces_.push_back({header_.size(), header_});
    for (const at::Tensor& tensor : tensors_) {
      pieces_.push_back({pieces_.back().end + tensor.nbytes(), BytesOf(tensor)});
    }
  }
  SafetensorsSource(const SafetensorsSource&) = delete;
  SafetensorsSource& operator=(const SafetensorsSource&) = delete;

  uint64_t size() const override { return pieces_.back().end; }

  absl::Status ReadAt(uint64_t offset, std::span<char> out) const override {
    for (auto piece = std::ranges::upper_bound(pieces_, offset, {}, &Piece::end); !out.empty();
         ++piece) {
      if (piece == pieces_.end())
        return absl::OutOfRangeError("read past the end of the checkpoint");
      const uint64_t start = piece->end - piece->bytes.size();
      const size_t count = piece->bytes.copy(out.data(), out.size(), offset - start);
      offset += count;
      out = out.subspan(count);
    }
    return absl::OkStatus();
  }

 private:
  struct Piece {
    uint64_t end;
    std::string_view bytes;
  };

  const std::string header_;
  const std::vector<at::Tensor> tensors_;
  std::vector<Piece> pieces_;
};

absl::Status ForTensor(const absl::Status& status, std::string_view name) {
  return Annotate(status, absl::StrCat("tensor ", Quote(name)));
}

}  // namespace

absl::StatusOr<at::Tensor> ReadTensor(const ByteSource& file, const SafetensorsEntry& entry) {
  const NoScope no_scope;
  absl::StatusOr<at::Tensor> tensor = MakeTensor(
      entry.type, [&](std::span<char> bytes) { return file.ReadAt(entry.offset, bytes); });
  if (!tensor.ok()) return ForTensor(tensor.status(), entry.name);
  return tensor;
}

absl::StatusOr<std::unique_ptr<ByteSource>> AsSafetensors(const Checkpoint& checkpoint) {
  SafetensorsHeader header{.metadata = checkpoint.metadata};
  Annotations annotations;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (const Kind kind = KindOf(tensor)) annotations.kinds[name] = kind.name();
    absl::StatusOr<TensorType> type = TypeOf(tensor);
    if (!type.ok()) return ForTensor(type.status(), name);
    header.entries.push_back({.name = name, .type = *std::move(type)});
  }
  WriteAnnotations(annotations, header.metadata);
  ABSL_ASSIGN_OR_RETURN(std::string header_bytes, LayOutSafetensors(header));
  return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<ByteSource>> {
    std::vector<at::Tensor> dense;
    dense.reserve(header.entries.size());
    for (const SafetensorsEntry& entry : header.entries) {
      dense.push_back(Dense(checkpoint.tensors.at(entry.name).detach()));
    }
    return std::make_unique<SafetensorsSource>(std::move(header_bytes), std::move(dense));
  });
}

}  // namespace torchd
