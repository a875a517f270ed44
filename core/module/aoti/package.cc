#include "core/module/aoti/package.h"

#include <sys/stat.h>

#include <fstream>
#include <map>
#include <random>
#include <system_error>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/mutex.h"
#include "caffe2/serialize/inline_container.h"
#include "re2/re2.h"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/format/sha256.h"
#include "core/module/aoti/size_guards.h"
#include "core/module/read_adapter.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;
using caffe2::serialize::PyTorchStreamReader;

constexpr std::string_view kHowToCompile =
    "torch._inductor.aoti_compile_and_package(program, package_path=\"model.pt2\", "
    "inductor_configs={\"always_keep_tensor_constants\": True})";

// A package's library can never be unloaded. The same package therefore always gets the same path,
// so that dlopen reuses the loaded copy.
struct Folders {
  const std::string prefix = absl::StrCat("torchd-", absl::Hex(std::random_device()()), "-");
  absl::Mutex mutex;
  std::map<fs::path, int> users ABSL_GUARDED_BY(mutex);
};

Folders& TheFolders() {
  static absl::NoDestructor<Folders> folders;
  return *folders;
}

// The archive path of the model's shared library. Fails unless there is exactly one.
absl::StatusOr<fs::path> FindLibrary(const std::vector<std::string>& records) {
  std::vector<std::string> libraries;
  for (const std::string& record : records) {
    if (RE2::FullMatch(record, R"(data/aotinductor/[^/]+/[^/]+\.wrapper\.so)"))
      libraries.push_back(record);
  }
  if (libraries.size() == 1) return libraries[0];
  return InvalidArgument("the package holds ", libraries.size(),
                         " models; package each on its own");
}

std::string CpuFlags() {
  std::ifstream info("/proc/cpuinfo");
  std::string line;
  while (std::getline(info, line) && !line.starts_with("flags")) line.clear();
  return line;
}

absl::Status CheckTarget(const nlohmann::json& metadata, c10::Device device) {
  const std::string compiled_for = metadata.value("AOTI_DEVICE_KEY", "cpu");
  if (c10::Device(compiled_for).type() != device.type()) {
    return FailedPrecondition("the package was compiled for ", Quote(compiled_for),
                              ", but `device` in the model's config is ", device.str());
  }
  // An instruction that the processor lacks would end the daemon.
  const std::string flags = CpuFlags();
  const std::string needed = metadata.value("AOTI_CPU_ISA", "");
  for (const std::string_view set : absl::StrSplit(needed, ' ', absl::SkipEmpty())) {
    const std::string flag = set == "AVX512" ? "avx512bw" : absl::AsciiStrToLower(set);
    if (flags.empty() || set == "INVALID_VEC_ISA" ||
        absl::StrContains(flags + " ", " " + flag + " "))
      continue;
    return FailedPrecondition(
        "the package was compiled for ", Quote(set),
        ", which this processor lacks; compile it on a machine like this one");
  }
  return absl::OkStatus();
}

absl::Status Extract(PyTorchStreamReader& reader, const fs::path& from, const fs::path& to) {
  for (const fs::path record : reader.getAllRecords()) {
    if (record.parent_path() != from) continue;
    const fs::path path = to / record.filename();
    std::ofstream file(path, std::ios::binary);
    auto chunks = reader.createChunkReaderIter(record, reader.getRecordSize(record), kChunkSize);
    std::string chunk(kChunkSize, '\0');
    while (const size_t size = chunks.next(chunk.data()))
      file.write(chunk.data(), static_cast<std::streamsize>(size));
    if (!file.flush()) return FileError("write", path);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Package>> Package::Unpack(const ByteSource& file,
                                                         c10::Device device) {
  ABSL_RETURN_IF_ERROR(CheckExpansion(file));
  PyTorchStreamReader reader(std::make_shared<ReadAdapter>(file));
  ABSL_ASSIGN_OR_RETURN(const fs::path record, FindLibrary(reader.getAllRecords()));
  const auto [text, size] =
      reader.getRecord((record.parent_path() / record.stem()).native() + "_metadata.json");
  ABSL_ASSIGN_OR_RETURN(const auto metadata, ParseJson({static_cast<char*>(text.get()), size}));
  ABSL_RETURN_IF_ERROR(CheckTarget(metadata, device));

  ABSL_ASSIGN_OR_RETURN(const std::string digest, Sha256Of(file));
  Folders& folders = TheFolders();
  const fs::path folder = fs::temp_directory_path() / (folders.prefix + digest.substr(0, 32));
  std::unique_ptr<Package> package;  // destroyed, on failure, after the lock is released
  const absl::MutexLock lock(folders.mutex);
  const bool is_new = !folders.users.contains(folder);
  if (is_new && mkdir(folder.c_str(), S_IRWXU) != 0) return FileError("create", folder);
  ++folders.users[folder];
  package.reset(new Package(folder / record.filename()));
  if (metadata.contains(kGuardsKey)) package->guards_ = metadata[kGuardsKey].get<std::string>();
  if (is_new) {
    ABSL_RETURN_IF_ERROR(Extract(reader, record.parent_path(), folder));
  }
  return package;
}

Package::~Package() {
  Folders& folders = TheFolders();
  const absl::MutexLock lock(folders.mutex);
  if (--folders.users[library_.parent_path()] > 0) return;
  folders.users.erase(library_.parent_path());
  std::error_code ignored;
  fs::remove_all(library_.parent_path(), ignored);
}

std::string Package::ReadKernelSource() const {
  std::string source;
  for (const fs::path& file : fs::directory_iterator(library_.parent_path())) {
    if (file.native().ends_with(".kernel.cpp")) source += ReadFile(file).value_or("");
  }
  return source;
}

absl::StatusOr<std::string> Package::ReadWrapperSource() const {
  absl::StatusOr<std::string> source = ReadFile(fs::path(library_).replace_extension(".cpp"));
  if (source.ok()) return source;
  return InvalidArgument(
      "the package lacks the wrapper's source, which says what inputs are safe; ", kHowToCompile,
      " includes it");
}

}  // namespace torchd
