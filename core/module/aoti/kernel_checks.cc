#include "core/module/aoti/kernel_checks.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <csetjmp>
#include <map>
#include <set>
#include <span>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"

#include "core/format/text.h"

// NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as integers.
namespace torchd {
namespace {

using Body = void (*)(void*);

struct OpenMp {
  void (*parallel)(Body, void*, unsigned,
                   unsigned) = reinterpret_cast<decltype(parallel)>(dlsym(RTLD_DEFAULT,
                                                                          "GOMP_parallel"));
  void (*barrier)() = reinterpret_cast<decltype(barrier)>(dlsym(RTLD_DEFAULT, "GOMP_barrier"));
};

const OpenMp& Real() {
  static const OpenMp real;
  return real;
}

// A region's phases are the stretches between its barriers.
struct Region {
  Body body;
  void* data;
  std::atomic<int> failed_phase = INT_MAX;
  std::string failure;  // written by the first thread to fail
};

struct Member {
  Region* region = nullptr;
  int phase = 0;
  std::jmp_buf exit;
};

thread_local Member member;
thread_local std::string failed_check;

// All threads leave at the barrier that ends the phase in which one failed, so none waits for ever.
void Barrier() {
  Real().barrier();
  if (member.region != nullptr && member.region->failed_phase <= member.phase++)
    std::longjmp(member.exit, 1);
}

void Check(bool holds, const char* /*function*/, const char* /*file*/, uint32_t /*line*/,
           const char* message) {
  if (holds) return;
  if (member.region == nullptr) throw std::invalid_argument(message);
  if (member.region->failed_phase.exchange(member.phase) == INT_MAX)
    member.region->failure = message;
  Barrier();
}

void RunMember(void* region) {
  member.region = static_cast<Region*>(region);
  member.phase = 0;
  if (setjmp(member.exit) == 0) {
    member.region->body(member.region->data);
    Barrier();
  }
  member.region = nullptr;
}

void Parallel(Body body, void* data, unsigned threads, unsigned flags) {
  if (!failed_check.empty()) return;
  Region region{body, data};
  Real().parallel(RunMember, &region, threads, flags);
  failed_check = std::move(region.failure);
}

// Points the library's imports of these names elsewhere, and returns the names of all its imports.
std::set<std::string> Redirect(const link_map& library,
                               const std::map<std::string, void*>& targets) {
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
      void*& address = *reinterpret_cast<void**>(slot);
      if (address == targets.at(name)) continue;
      const size_t page = getpagesize();
      if (mprotect(reinterpret_cast<void*>(slot / page * page), page, PROT_READ | PROT_WRITE) != 0)
        throw std::runtime_error("cannot change the package's imports");
      address = targets.at(name);
    }
  }
  return imports;
}

}  // namespace

absl::Status GuardKernelChecks(const std::filesystem::path& library, bool& is_safe) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  link_map* map = nullptr;
  if (handle == nullptr || dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot load the package's code: ", Printable(dlerror()),
        "; it must be compiled with the PyTorch release that torchd was built with, and $TMPDIR "
        "must allow execution"));
  }
  std::map<std::string, void*> targets = {{"aoti_torch_check", reinterpret_cast<void*>(Check)}};
  if (Real().parallel != nullptr) {
    targets["GOMP_parallel"] = reinterpret_cast<void*>(Parallel);
    targets["GOMP_barrier"] = reinterpret_cast<void*>(Barrier);
  }
  const std::set<std::string> imports = Redirect(*map, targets);
  is_safe = !imports.contains("aoti_torch_check") ||
            !(imports.contains("__kmpc_fork_call") ||
              (imports.contains("GOMP_parallel") && Real().parallel == nullptr));
  return absl::OkStatus();
}

std::string TakeFailedKernelCheck() { return std::exchange(failed_check, {}); }

}  // namespace torchd
// NOLINTEND(performance-no-int-to-ptr)
