#include "core/serving/batching.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <type_traits>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/format/text.h"
#include "core/serving/run.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

template <typename Word>
void AppendWord(std::string& key, Word word) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(Word)>>(word);
  key.append(bytes.begin(), bytes.end());
}

void AppendText(std::string& key, std::string_view text) {
  AppendWord(key, static_cast<uint32_t>(text.size()));
  key.append(text);
}

// Other values that are likely to be valid too: the same ones in reverse, and floats made smaller.
absl::StatusOr<PlainValues> Vary(const PlainValues& plain) {
  return CatchErrors([&]() -> absl::StatusOr<PlainValues> {
    ABSL_ASSIGN_OR_RETURN(Values values, FromPlain(plain));
    for (NamedValue& value : values) {
      at::Tensor* tensor = value.tensor();
      if (tensor == nullptr) continue;
      *tensor = tensor->flip(-1);
      if (tensor->is_floating_point()) *tensor = tensor->mul(0.5).add(0.25);
    }
    return ToPlain(values);
  });
}

// Kernels sum in another order for another batch size, so floats differ in their last digits.
bool Close(const at::Tensor& a, const at::Tensor& b) {
  if (a.sizes() != b.sizes() || a.dtype() != b.dtype()) return false;
  if (BytesOf(a) == BytesOf(b)) return true;
  if (!a.is_floating_point() && !a.is_complex()) return false;
  const at::ScalarType wide = a.is_complex() ? at::kComplexDouble : at::kDouble;
  const double tolerance = a.element_size() >= 4 ? 1e-4 : 3e-2;
  const double scale = a.to(wide).abs().nan_to_num(0, 0, 0).max().item<double>();
  return a.to(wide).allclose(b.to(wide), tolerance, tolerance * scale, /*equal_nan=*/true);
}

absl::Status CheckRowsAreIndependent(const Version& version, std::unique_ptr<Replica>& replica,
                                     const Probe& probe) {
  std::array probes = {probe, Probe{probe.method, Vary(probe.inputs).value_or(probe.inputs)}};
  std::array alone = {RunProbe(version, replica, probes[0]), RunProbe(version, replica, probes[1])};
  if (!alone[1].outputs.ok()) {
    probes[1] = probes[0];
    alone[1] = alone[0];
  }
  ABSL_RETURN_IF_ERROR(alone[0].outputs.status());
  ABSL_ASSIGN_OR_RETURN(const Values first, FromPlain(probes[0].inputs));
  ABSL_ASSIGN_OR_RETURN(const Values second, FromPlain(probes[1].inputs));
  const RunResult together =
      RunInScope(version, replica, probe.method, std::array{&first, &second});
  if (alone[0].wrote_to_itself || alone[1].wrote_to_itself || together.wrote_to_itself) {
    return absl::FailedPreconditionError("it writes to its own state");
  }
  ABSL_RETURN_IF_ERROR(Annotate(together.outputs.status(), "it fails on a batch"));
  ABSL_ASSIGN_OR_RETURN(const auto parts,
                        SplitRows(*together.outputs, std::array{RowsOf(first), RowsOf(second)}));
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto same = [](const NamedValue& a, const NamedValue& b) {
      return a.name == b.name && a.tensor() != nullptr && Close(*a.tensor(), *b.tensor());
    };
    if (!std::ranges::equal(*alone[i].outputs, parts[i], same)) {
      return absl::FailedPreconditionError("its answers in a batch differ from its answers alone");
    }
  }
  return absl::OkStatus();
}

}  // namespace

int64_t RowsOf(const Values& values) {
  int64_t rows = 0;
  for (const NamedValue& value : values) {
    const at::Tensor* tensor = value.tensor();
    if (tensor == nullptr) continue;
    if (tensor->dim() == 0 || tensor->size(0) == 0 || (rows != 0 && tensor->size(0) != rows))
      return 0;
    rows = tensor->size(0);
  }
  return rows;
}

std::string BatchKey(const Version& version, const Values& inputs) {
  std::string key;
  key.reserve(64);
  AppendWord(key, &version);
  for (const NamedValue& input : inputs) {
    AppendText(key, input.name);
    AppendWord(key, static_cast<uint8_t>(input.value.index()));
    std::visit(
        [&]<typename T>(const T& value) {
          if constexpr (std::is_same_v<T, at::Tensor>) {
            AppendWord(key, value.scalar_type());
            AppendWord(key, static_cast<uint8_t>(value.dim()));
            for (const int64_t size : value.sizes().slice(1)) AppendWord(key, size);
          } else if constexpr (std::is_same_v<T, std::string>) {
            AppendText(key, value);
          } else if constexpr (std::is_arithmetic_v<T>) {
            AppendWord(key, value);
          }
        },
        input.value);
  }
  return key;
}

absl::StatusOr<std::vector<Values>> SplitRows(const Values& outputs,
                                              std::span<const int64_t> rows) {
  const int64_t total = std::reduce(rows.begin(), rows.end());
  std::vector<Values> parts(rows.size());
  for (const NamedValue& output : outputs) {
    const at::Tensor* tensor = output.tensor();
    if (tensor == nullptr || tensor->dim() == 0 || tensor->size(0) != total) {
      return absl::FailedPreconditionError(absl::StrCat("output ", Quote(output.name), " is ",
                                                        Describe(output.value), " for a batch of ",
                                                        total, " rows"));
    }
    int64_t start = 0;
    for (size_t i = 0; i < rows.size(); start += rows[i++]) {
      parts[i].push_back({output.name, tensor->narrow(0, start, rows[i])});
    }
  }
  return parts;
}

void DecideBatching(Version& version, std::unique_ptr<Replica>& replica, const Probe& probe) {
  const absl::Status independent =
      CatchErrors([&] { return CheckRowsAreIndependent(version, replica, probe); });
  if (independent.ok()) {
    version.batching = Batching::kOn;
  } else {
    StopBatching(version, independent.message());
  }
}

void StopBatching(Version& version, std::string_view reason) {
  if (version.batching.exchange(Batching::kOff) == Batching::kOff) return;
  ABSL_LOG(WARNING) << "model " << Quote(version.traffic->model) << " version "
                    << version.record.number << " runs its requests one by one, because " << reason;
}

}  // namespace torchd
