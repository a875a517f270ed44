#include "core/loading/module_kinds.h"

#include "core/base/text.h"
#include "core/models/catalog.h"
#include "core/module/aoti/served_package.h"
#include "core/module/script/served_script.h"

namespace torchd {

absl::StatusOr<LoadedModule> LoadModule(std::string_view kind, const ByteSource& file,
                                        c10::Device device) {
  if (kind == kTorchScript) return LoadScriptModule(file, device);
  if (kind == kEager) return LoadEagerModule(file, device);
  if (kind == kAotInductor) return LoadPackage(file, device);
  return Unimplemented("this torchd cannot load a module of kind ", Quote(kind));
}

}  // namespace torchd
