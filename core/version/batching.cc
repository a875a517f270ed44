#include "core/version/batching.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/base/text.h"
#include "core/tensor/errors.h"
#include "core/tensor/run_guard.h"
#include "core/version/padded.h"
#include "core/version/row_independence.h"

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

void LogStop(const Version& version, std::string_view which, std::string_view reason) {
  ABSL_LOG(WARNING) << "model " << Quote(version.model) << " version " << version.record.number
                    << " runs " << which << " one by one, because " << reason;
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

bool HasIndependentRows(const Version& version) {
  const bool has_own_padding = version.padding.is_free || version.padding.inputs.empty();
  return version.interface.signatures()[0].has_independent_rows && has_own_padding &&
         version.config->declared.inputs.empty();
}

std::string FormOf(const Version& version, const Values& inputs) {
  std::string form;
  AppendWord(form, LengthOf(version.padding, inputs) > 0);
  for (const NamedValue& input : inputs) {
    AppendText(form, input.name);
    AppendText(form, input.kind);
    AppendWord(form, static_cast<uint8_t>(input.value.index()));
    if (const at::Tensor* tensor = input.tensor()) {
      AppendWord(form, tensor->scalar_type());
      AppendWord(form, static_cast<uint8_t>(tensor->dim()));
    }
    if (const auto* number = std::get_if<int64_t>(&input.value)) AppendWord(form, *number);
    if (const auto* truth = std::get_if<bool>(&input.value)) AppendWord(form, *truth);
    if (const auto* text = std::get_if<std::string>(&input.value)) AppendText(form, *text);
  }
  return form;
}

std::string BatchKey(const Version& version, const BatchVerdicts& verdicts, const std::string& form,
                     const Values& inputs) {
  std::string key;
  key.reserve(form.size() + 48);
  AppendWord(key, &verdicts);
  AppendText(key, form);
  const bool pads = LengthOf(version.padding, inputs) > 0;
  for (const NamedValue& input : inputs) {
    if (const auto* number = std::get_if<double>(&input.value)) AppendWord(key, *number);
    if (input.tensor() == nullptr) continue;
    const auto pad = pads ? version.padding.inputs.find(input.name) : version.padding.inputs.end();
    for (int64_t dim = 1; dim < input.tensor()->dim(); ++dim) {
      if (pad == version.padding.inputs.end() || dim != pad->second.dim)
        AppendWord(key, input.tensor()->size(dim));
    }
  }
  return key;
}

absl::StatusOr<std::vector<Values>> SplitRows(const Padding& padding, const Values& outputs,
                                              std::span<const Values* const> requests) {
  std::vector<int64_t> rows;
  std::vector<int64_t> lengths;
  for (const Values* request : requests) {
    rows.push_back(RowsOf(*request));
    lengths.push_back(LengthOf(padding, *request));
  }
  const int64_t total = std::reduce(rows.begin(), rows.end());
  std::vector<Values> parts(rows.size());
  for (const NamedValue& output : outputs) {
    const at::Tensor* tensor = output.tensor();
    if (tensor == nullptr || tensor->dim() == 0 || tensor->size(0) != total) {
      return FailedPrecondition("output ", Quote(output.name), " is ", Describe(output.value),
                                " for a batch of ", total, " rows");
    }
    int64_t start = 0;
    for (size_t i = 0; i < rows.size(); start += rows[i++]) {
      parts[i].push_back({output.name, tensor->narrow(0, start, rows[i]), output.kind});
    }
  }
  const int64_t longest = std::ranges::max(lengths);
  for (size_t i = 0; i < parts.size(); ++i) {
    if (lengths[i] == longest) continue;
    ABSL_RETURN_IF_ERROR(CatchErrors([&] { return Trim(padding, longest, lengths[i], parts[i]); }));
  }
  return parts;
}

void DecideBatching(const Version& version, BatchVerdicts& verdicts,
                    std::unique_ptr<Replica>& replica, const std::string& form, const Probe& probe,
                    Prober& prober) {
  const absl::StatusOr<bool> independent = CatchErrors(
      [&] { return CheckRowsAreIndependent(version, verdicts, replica, probe, prober); });
  if (!independent.ok() && !kShortOfMemory.IsOn(independent.status())) {
    StopBatchingForm(version, verdicts, form, FromPlain(probe.inputs).value_or(Values()),
                     independent.status().message());
  } else if (independent.value_or(false)) {
    verdicts.Allow(form);
  } else {
    verdicts.Release(form);
  }
}

void DecideBatching(const Version& version, BatchVerdicts& verdicts, std::span<const Probe> probes,
                    Prober& prober) {
  std::unique_ptr<Replica> replica;
  for (const Probe& probe : probes) {
    if (probe.method != version.config->method || verdicts.stopped()) continue;
    const Values inputs = FromPlain(probe.inputs).value_or(Values());
    if (const std::string form = FormOf(version, inputs);
        RowsOf(inputs) > 0 && verdicts.Claim(form))
      DecideBatching(version, verdicts, replica, form, probe, prober);
  }
}

void StopBatchingForm(const Version& version, BatchVerdicts& verdicts, const std::string& form,
                      const Values& example, std::string_view reason) {
  if (!verdicts.Stop(form)) return;
  const std::string inputs = absl::StrJoin(
      example, ", ",
      [](std::string* out, const NamedValue& input) { out->append(Describe(input.value)); });
  LogStop(version, absl::StrCat("requests like ", inputs), reason);
}

void StopBatchingStatefulVersion(const Version& version, BatchVerdicts& verdicts) {
  if (verdicts.StopAll()) LogStop(version, "its requests", "it writes to its own state, or may");
}

}  // namespace torchd
