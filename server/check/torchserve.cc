#include "server/check/torchserve.h"

#include <algorithm>
#include <array>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

#include "core/base/json.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/format/assets.h"
#include "core/format/file_kind.h"
#include "core/format/shards.h"
#include "core/store/store.h"
#include "server/check/scratch.h"
#include "server/check/trial_load.h"
#include "server/check/zip_file.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

constexpr const char* kArchiveManifest = "MAR-INF/MANIFEST.json";

struct Archive {
  fs::path path;
  fs::path files;  // the folder of unpacked files
  std::string name;
  std::string weights;  // this and the rest come from the manifest, and may be empty
  std::string model_code;
  std::string handler;
  std::string settings;
};

// Names in the archive, each with its name in a model folder.
using Placement = std::vector<std::pair<std::string, std::string>>;

FileKind KindOfFile(const fs::path& path) {
  const auto file = OpenFile(path);
  return file.ok() ? GuessFileKind(**file) : FileKind::kUnknown;
}

absl::StatusOr<Archive> OpenArchive(const fs::path& path, const fs::path& scratch) {
  std::error_code error;
  Archive archive{.path = path, .files = fs::is_directory(path, error) ? path : scratch};
  if (archive.files == scratch && path.extension() != ".mar")
    return InvalidArgument("unpack it with `tar -xf`, and check the folder that it holds");
  if (archive.files == scratch) {
    ABSL_RETURN_IF_ERROR(Unzip(path, scratch));
  }
  if (!fs::exists(archive.files / kArchiveManifest, error))
    return InvalidArgument("it has no ", kArchiveManifest);
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(archive.files / kArchiveManifest));
  const absl::StatusOr<nlohmann::json> manifest = ParseJson(text);
  ABSL_RETURN_IF_ERROR(Annotate(manifest.status(), kArchiveManifest));
  const auto field = [&](const char* key) {
    const nlohmann::json::json_pointer where(absl::StrCat("/model/", key));
    const bool is_there = manifest->contains(where) && manifest->at(where).is_string();
    return is_there ? manifest->at(where).get<std::string>() : "";
  };
  archive.name =
      CheckModelName(field("modelName")).ok() ? field("modelName") : path.stem().native();
  archive.weights = field("serializedFile");
  archive.model_code = field("modelFile");
  archive.handler = field("handler");
  archive.settings = field("configFile");
  if (!archive.weights.empty()) {
    ABSL_RETURN_IF_ERROR(CheckRelativeName(archive.weights));
    return archive;
  }
  // A handler may load a module that came as an extra file.
  std::vector<std::string> modules = LocalDisk().NamesIn(archive.files);
  std::erase_if(modules, [&](const std::string& name) {
    const FileKind kind = KindOfFile(archive.files / name);
    return kind != FileKind::kTorchScript && kind != FileKind::kTorchExport;
  });
  if (modules.size() == 1) archive.weights = modules[0];
  return archive;
}

// Empty if there is no module that torchd might run.
Placement PlacementOf(const Archive& archive) {
  const FileKind kind = KindOfFile(archive.files / archive.weights);
  if (kind == FileKind::kTorchScript) return {{archive.weights, "model.pt"}};
  if (kind == FileKind::kTorchExport) return {{archive.weights, "model.pt2"}};
  std::vector<std::string> names = LocalDisk().NamesIn(archive.files);
  if (std::ranges::count(names, "config.json") == 0) return {};
  Placement placement;
  for (const std::string& name : names) {
    if (name == "config.json" || name.ends_with(".safetensors") ||
        name.starts_with("pytorch_model") || std::ranges::count(kCheckpointNames, name) > 0)
      placement.emplace_back(name, name);
  }
  if (placement.size() == 1 && !archive.weights.empty())
    placement.emplace_back(archive.weights, "weights.pt");
  return placement;
}

Placement WithAssets(const Archive& archive, Placement placement) {
  for (const std::string& name : LocalDisk().NamesIn(archive.files)) {
    if (!AssetGroupOf(name).empty() && !IsDescribingAsset(name)) placement.emplace_back(name, name);
  }
  return placement;
}

absl::StatusOr<Verdict> TryPlacement(const Archive& archive, const Placement& placement) {
  const ScratchFolder folder;
  for (const auto& [from, to] : placement)
    fs::create_symlink(fs::absolute(archive.files / from), folder.path() / to);
  return TryModel({archive.name, folder.path()});
}

std::string ShellWord(std::string_view word) {
  const auto is_plain = [](char letter) {
    return absl::ascii_isalnum(letter) || absl::StrContains("_-./", letter);
  };
  if (std::ranges::all_of(word, is_plain)) return std::string(word);
  return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", R"('\'')"}}), "'");
}

std::string Commands(const Archive& archive, const Placement& placement) {
  const std::string folder = "models/" + archive.name;
  std::string commands = absl::StrCat("mkdir -p ", ShellWord(folder), "\n");
  for (const auto& [from, to] : placement) {
    const std::string target = ShellWord(absl::StrCat(folder, "/", to));
    if (archive.files == archive.path) {
      absl::StrAppend(&commands, "cp ", ShellWord((archive.path / from).native()), " ", target,
                      "\n");
    } else {
      absl::StrAppend(&commands, "unzip -p ", ShellWord(archive.path.native()), " ",
                      ShellWord(from), " > ", target, "\n");
    }
  }
  return commands + "torchd models";
}

std::string HowToExport(const Archive& archive) {
  const FileKind kind = KindOfFile(archive.files / archive.weights);
  const bool are_weights = kind == FileKind::kTorchSave || kind == FileKind::kOldTorchSave ||
                           kind == FileKind::kSafetensors;
  return absl::StrCat(
      archive.weights.empty() ? "it names no model file"
      : are_weights ? Quote(archive.weights) + " has weights, but no code that runs without Python"
                    : Quote(archive.weights) + " is not a module that torchd can run",
      "\nunzip the archive, build the model in Python as ",
      Quote(archive.model_code.empty() ? archive.handler : archive.model_code),
      " does, load its weights, and export it once:\n  torchd.export(model, example_inputs, ",
      nlohmann::json("models/" + archive.name).dump(), ")",
      are_weights ? "\nafter that, `torchctl push` takes such weights as they are" : "");
}

std::string AboutHandler(const std::string& handler) {
  if (handler == "image_classifier") {
    return "for /predictions to prepare images as the handler 'image_classifier' does, add this "
           "preprocessor_config.json: "
           R"({"size": {"shortest_edge": 256}, "do_center_crop": true, "crop_size": 224, )"
           R"("image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]})";
  }
  constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kKnown = {{
      {"image_segmenter", "decode the image, resize it to 256, crop it to 224 and normalize it"},
      {"object_detector", "decode the image, and filter the boxes by their scores"},
      {"text_classifier", "tokenize the text, and take the softmax"},
  }};
  const auto* known = std::ranges::find(kKnown, handler, &decltype(kKnown)::value_type::first);
  return absl::StrCat("the handler ", Quote(handler), " is Python and is not run; clients send ",
                      "tensors, so they must ",
                      known != kKnown.end() ? known->second : "do its preprocess and postprocess");
}

}  // namespace

bool IsTorchServeArchive(const fs::path& path) {
  std::error_code error;
  return fs::is_directory(path, error)
             ? fs::exists(path / kArchiveManifest, error)
             : path.extension() == ".mar" || path.native().ends_with(".tar.gz");
}

bool CheckTorchServeArchive(const fs::path& path, std::ostream& out) {
  const ScratchFolder scratch;
  const absl::StatusOr<Archive> archive = OpenArchive(path, scratch.path());
  out << Printable(path.native()) << ": ";
  if (!archive.ok()) {
    out << "blocked\n" << Indented(archive.status().message(), 2);
    return false;
  }
  const Placement placement = PlacementOf(*archive);
  Verdict verdict;
  if (!placement.empty()) {
    const absl::StatusOr<Verdict> tried = TryPlacement(*archive, WithAssets(*archive, placement));
    verdict = tried.value_or(Verdict{.problem = std::string(tried.status().message())});
  }
  const bool passes = !placement.empty() && verdict.problem.empty();
  if (passes) {
    out << "ok, once it is unpacked\n"
        << Indented(verdict.versions[0], 2) << Indented("to serve it:", 2)
        << Indented(Commands(*archive, WithAssets(*archive, placement)), 4);
  } else {
    out << "blocked\n";
    if (!verdict.problem.empty()) out << Indented(verdict.problem, 2);
    if (placement.empty() || placement.size() > 1) out << Indented(HowToExport(*archive), 2);
  }
  if (!archive->handler.empty()) verdict.notes.push_back(AboutHandler(archive->handler));
  if (!archive->settings.empty()) {
    verdict.notes.push_back(
        absl::StrCat(Quote(archive->settings), " is not read; its batchSize and maxBatchDelay are ",
                     "batching.max_size and batching.max_wait in a torchd.yaml"));
  }
  for (const std::string& note : verdict.notes) out << Indented("note: " + note, 2);
  return passes;
}

}  // namespace torchd
