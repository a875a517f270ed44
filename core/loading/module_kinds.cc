#include "core/loading/module_kinds.h"

#include "core/base/text.h"
#include "core/checkpoint/zip_archive.h"
#include "core/models/catalog.h"
#include "core/module/aoti/served_package.h"
#include "core/module/program/served_program.h"
#include "core/module/script/served_script.h"

namespace torchd {

std::string_view KindOfArchive(std::string_view name, const SharedBytes& file) {
  if (!name.ends_with(".pt2")) return kTorchScript;
  const auto is_compiled = [](const std::string& member) {
    return member.starts_with("data/aotinductor/");
  };
  const auto archive = ZipArchive::Open(file);
  return archive.ok() && std::ranges::any_of((*archive)->MemberNames(), is_compiled) ? kAotInductor
                                                                                     : kProgram;
}

absl::StatusOr<LoadedModule> LoadModule(std::string_view kind, const ByteSource& file,
                                        c10::Device device) {
  if (kind == kTorchScript) return LoadScriptModule(file, device);
  if (kind == kProgram) return LoadProgram(file, device);
  if (kind == kEager) return LoadEagerModule(file, device);
  if (kind == kAotInductor) return LoadPackage(file, device);
  return Unimplemented("this torchd cannot load a module of kind ", Quote(kind));
}

}  // namespace torchd
