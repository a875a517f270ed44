#include "core/module/aoti/imports.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <span>
#include <stdexcept>
#include <utility>

// NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as integers.
namespace torchd {

std::set<std::string> RedirectImports(void* handle, const std::map<std::string, void*>& targets) {
  const link_map* map = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0)
    throw std::runtime_error(dlerror());
  const link_map& library = *map;
  std::map<ElfW(Sxword), ElfW(Addr)> dynamic;
  for (const ElfW(Dyn)* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry)
    dynamic[entry->d_tag] = entry->d_un.d_ptr;
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(dynamic[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(dynamic[DT_STRTAB]);
  std::set<std::string> imports;
  for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    for (const ElfW(Rela) & relocation :
         std::span(reinterpret_cast<const ElfW(Rela)*>(dynamic[table]),
                   dynamic[size] / sizeof(ElfW(Rela)))) {
      const std::string name = names + symbols[ELF64_R_SYM(relocation.r_info)].st_name;
      imports.insert(name);
      if (!targets.contains(name)) continue;
      const ElfW(Addr) slot = library.l_addr + relocation.r_offset;

      const size_t page = getpagesize();
      if (mprotect(reinterpret_cast<void*>(slot / page * page), page, PROT_READ | PROT_WRITE) != 0)
        throw std::runtime_error("cannot change the package's imports");
      *reinterpret_cast<void**>(slot) = targets.at(name);
    }
  }
  return imports;
}

}  // namespace torchd
// NOLINTEND(performance-no-int-to-ptr)
