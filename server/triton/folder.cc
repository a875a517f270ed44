#include "server/triton/folder.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <system_error>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/format/shards.h"
#include "core/loading/module_kinds.h"
#include "server/triton/config.h"

namespace torchd {
namespace {

constexpr size_t kMaxVersionDigits = 18;

// The newest first.
std::vector<int64_t> Chosen(const inference::ModelVersionPolicy& policy,
                            const std::set<int64_t>& numbers, std::vector<std::string>& notes) {
  std::vector<int64_t> chosen(numbers.rbegin(), numbers.rend());
  if (policy.has_specific()) {
    const auto& wanted = policy.specific().versions();
    std::erase_if(chosen, [&](int64_t number) { return std::ranges::count(wanted, number) == 0; });
    for (const int64_t number : wanted) {
      if (!numbers.contains(number))
        notes.push_back(absl::StrCat("version_policy names ", number, ", which has no folder"));
    }
  } else if (!policy.has_all()) {
    chosen.resize(
        std::min<size_t>(chosen.size(), policy.has_latest() ? policy.latest().num_versions() : 1));
  }
  return chosen;
}

NumberedModule ReadNumbered(ModelFiles& files, int64_t number, const std::string& module_file) {
  const auto inside = [&](std::string_view name) { return absl::StrCat(number, "/", name); };
  std::string name = inside(module_file.empty() ? "model.pt" : module_file);
  if (module_file.empty() && !files.Has(name) && files.Has(inside("model.pt2")))
    name = inside("model.pt2");
  NumberedModule folder{number, std::string(kTorchScript)};
  if (files.Has(name)) {
    folder.module = files.Open(name);
    if (folder.module.ok()) folder.module_kind = KindOfArchive(name, folder.module->bytes);
    return folder;
  }
  std::string other;
  for (const char* foreign : {"model.onnx", "model.plan", "model.py", "model.savedmodel",
                              "model.graphdef", "model.xml", "model.dali", "model.json"}) {
    if (files.Has(inside(foreign)))
      other = absl::StrCat("; ", inside(foreign), " is neither TorchScript nor AOTInductor");
  }
  folder.module = FailedPrecondition("there is no ", Quote(name), other);
  return folder;
}

}  // namespace

std::optional<int64_t> VersionNumberIn(std::string_view folder_name) {
  int64_t number = 0;
  if (folder_name.starts_with('0') || folder_name.size() > kMaxVersionDigits ||
      !std::ranges::all_of(folder_name, absl::ascii_isdigit) ||
      !absl::SimpleAtoi(folder_name, &number))
    return std::nullopt;
  return number;
}

std::optional<std::set<int64_t>> TritonVersionsIn(const std::filesystem::path& folder,
                                                  ModelFiles& files) {
  const auto has = [&](const std::string& name) { return files.Has(name); };
  const bool has_config = has("config.pbtxt");
  const bool has_own_module =
      has("model.pt") || has("model.pt2") || (has("config.json") && !has_config);
  if (has_own_module && !has_config) return std::nullopt;
  has(".");  // so that a new numbered folder is noticed
  std::set<int64_t> numbers;
  bool any_has_module = false;
  for (const std::string& name : LocalDisk().NamesIn(folder)) {
    std::error_code error;
    const std::optional<int64_t> number = VersionNumberIn(name);
    if (!number || !has(name) || !std::filesystem::is_directory(folder / name, error)) continue;
    numbers.insert(*number);
    any_has_module = any_has_module || has(name + "/model.pt") || has(name + "/model.pt2");
  }
  if (has_own_module ? !any_has_module : numbers.empty() && !has_config) return std::nullopt;
  return numbers;
}

absl::Status ReadTritonFolder(ModelFiles& files, const std::string& model,
                              const std::set<int64_t>& numbers, FolderContents& contents) {
  ConfigReader read(files);
  std::string text;
  if (files.Has("config.pbtxt")) {
    ABSL_ASSIGN_OR_RETURN(text, read("config.pbtxt"));
  }
  const absl::StatusOr<TritonConfig> config = ParseTritonConfig(text, model, std::ref(read));
  if (!config.ok()) return InvalidArgument("config.pbtxt: ", config.status().message());
  ABSL_RETURN_IF_ERROR(read.ReadYaml(config->base, contents));
  if (!contents.config.source.path.empty())
    return InvalidArgument("torchd.yaml: `source` does not go with numbered folders");

  contents.notes = config->ignored;
  contents.folder_numbers = numbers;
  for (const int64_t number : Chosen(config->policy, numbers, contents.notes))
    contents.numbered.push_back(ReadNumbered(files, number, config->module_file));
  for (std::string& note : contents.notes) note.insert(0, "config.pbtxt: ");
  for (const char* stray : {"model.pt", "model.pt2", "model.safetensors"}) {
    if (files.Has(stray))
      contents.notes.push_back(absl::StrCat(stray, " is ignored, as it is in no numbered folder"));
  }
  if (contents.numbered.empty()) {
    return FailedPrecondition(
        numbers.empty() ? "there is a config.pbtxt, but no folder such as 1/ with a model.pt; a "
                          "version's number cannot start with 0"
                        : "config.pbtxt: version_policy chooses none of the numbered folders");
  }
  contents.module_kind = contents.numbered[0].module_kind;
  contents.module = contents.numbered[0].module.value_or(ModelFile());
  return absl::OkStatus();
}

}  // namespace torchd
