#include "core/module/aoti/kernel_guards.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <csetjmp>
#include <csignal>
#include <map>
#include <ostream>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/match.h"
#include "torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h"
#include "torch/csrc/inductor/aoti_torch/utils.h"

#include "core/base/text.h"
#include "core/format/byte_source.h"
#include "core/tensor/errors.h"
#include "core/tensor/operator_checks.h"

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

struct Faults {
  std::atomic<bool> divided_by_zero = false;
  std::string failed_check;  // written by the first thread of a region to fail
};

// A region's phases are the stretches between its barriers.
struct Region {
  Body body;
  void* data;
  Faults* faults;
  std::atomic<int> failed_phase = INT_MAX;
};

// One thread's state in a run. Thread-local, because generated code and SIGFPE pass no context.
struct ThreadState {
  Faults* faults = nullptr;
  Region* region = nullptr;
  int phase = 0;
  std::jmp_buf exit;
};
thread_local ThreadState state;

// If a thread fails, all threads leave the region at the next barrier, so that none waits for ever.
void Barrier() {
  Real().barrier();
  if (state.region == nullptr) return;
  if (state.region->failed_phase <= state.phase) std::longjmp(state.exit, 1);
  ++state.phase;
}

void Check(bool holds, const char* /*function*/, const char* /*file*/, uint32_t /*line*/,
           const char* message) {
  if (holds) return;
  if (state.region == nullptr) throw std::invalid_argument(message);
  if (state.region->failed_phase.exchange(state.phase) == INT_MAX)
    state.faults->failed_check = message;
  Barrier();
}

void RunRegionThread(void* region) {
  state.region = static_cast<Region*>(region);
  state.phase = 0;
  Faults* const outer = std::exchange(state.faults, state.region->faults);
  if (setjmp(state.exit) == 0) {
    state.region->body(state.region->data);
    Barrier();
  }
  state.region = nullptr;
  state.faults = outer;
}

void Parallel(Body body, void* data, unsigned threads, unsigned flags) {
  if (state.faults == nullptr) return Real().parallel(body, data, threads, flags);
  if (!state.faults->failed_check.empty()) return;
  Region region{body, data, state.faults};
  Real().parallel(RunRegionThread, &region, threads, flags);
}

// A package calls these kernels without the dispatcher, and so without its checks.
template <auto Kernel>
AOTITorchError CheckedBags(AtenTensorHandle weight, AtenTensorHandle indices,
                           AtenTensorHandle offsets, int32_t scales, int64_t mode, int32_t sparse,
                           AtenTensorHandle* factors, int32_t has_last_offset, int64_t padding,
                           AtenTensorHandle* out0, AtenTensorHandle* out1, AtenTensorHandle* out2,
                           AtenTensorHandle* out3) {
  using torch::aot_inductor::tensor_handle_to_tensor_pointer;
  CheckBags(*tensor_handle_to_tensor_pointer(indices), *tensor_handle_to_tensor_pointer(offsets),
            has_last_offset != 0);
  return Kernel(weight, indices, offsets, scales, mode, sparse, factors, has_last_offset, padding,
                out0, out1, out2, out3);
}

// The length of an x86-64 div or idiv: prefixes, the opcode, then its one operand.
size_t DivisionLength(const unsigned char* code) {
  size_t length = 0;
  while (code[length] < 0xf6) ++length;
  ++length;
  const unsigned mode = code[length] >> 6U;
  unsigned base = code[length++] & 7U;
  if (mode != 3 && base == 4) base = code[length++] & 7U;
  if (mode == 1) return length + 1;
  return mode == 2 || (mode == 0 && base == 5) ? length + 4 : length;
}

struct sigaction earlier_action;

// Inside a run, skips the division. Any other SIGFPE goes to the previous handler.
void OnArithmeticFault(int signal, siginfo_t* info, void* context) {
  if (state.faults == nullptr || info->si_code != FPE_INTDIV) {
    sigaction(signal, &earlier_action, nullptr);
    (void)std::raise(signal);
    return;
  }
  state.faults->divided_by_zero = true;
  static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP] +=
      static_cast<greg_t>(DivisionLength(static_cast<const unsigned char*>(info->si_addr)));
}

absl::StatusOr<bool> FileContains(const std::filesystem::path& path, std::string_view text) {
  ABSL_ASSIGN_OR_RETURN(const auto file, OpenFile(path));
  std::string window;
  bool found = false;
  ABSL_RETURN_IF_ERROR(ForEachChunk(*file, [&](std::string_view chunk) {
    window.erase(0, window.size() - std::min(window.size(), text.size())).append(chunk);
    found = found || absl::StrContains(window, text);
    return absl::OkStatus();
  }));
  return found;
}

// Redirects the library's imports of the symbols in `targets`, and returns the names of all its
// imports. `handle` comes from dlopen. May throw.
// NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as integers.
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
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace

absl::StatusOr<const KernelGuards*> KernelGuards::For(const std::filesystem::path& library) {
  static absl::Mutex mutex(absl::kConstInit);
  static absl::NoDestructor<std::map<std::filesystem::path, KernelGuards>> known;
  const absl::MutexLock lock(mutex);
  if (const auto found = known->find(library); found != known->end()) return &found->second;
  // The compiler emits this symbol only if it cannot rule out a zero divisor.
  ABSL_ASSIGN_OR_RETURN(const bool may_divide_by_zero,
                        FileContains(library, "inductor_cpu_note_integer_div_by_zero"));
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    return InvalidArgument(
        "cannot load the package's code: ", Printable(dlerror()),
        "; it must be compiled with the PyTorch release that torchd was built with, and $TMPDIR "
        "must allow execution");
  }
  struct sigaction action{};
  action.sa_sigaction = OnArithmeticFault;
  action.sa_flags = SA_SIGINFO;
  if (known->empty()) sigaction(SIGFPE, &action, &earlier_action);

  KernelGuards& guards = (*known)[library];
  guards.runs_alone_ = may_divide_by_zero;
  // Silence the library's std::cerr: its errors are also thrown, and each replica logs a false
  // alarm.
  static absl::NoDestructor<std::ostream> silence(nullptr);
  std::map<std::string, void*> targets = {
      {"_ZSt4cerr", silence.get()},
      {"aoti_torch_check", reinterpret_cast<void*>(Check)},
      {"aoti_torch_cpu__embedding_bag",
       reinterpret_cast<void*>(CheckedBags<aoti_torch_cpu__embedding_bag>)},
      {"aoti_torch_cpu__embedding_bag_forward_only",
       reinterpret_cast<void*>(CheckedBags<aoti_torch_cpu__embedding_bag_forward_only>)},
      {"inductor_cpu_integer_div_error_flag", static_cast<void*>(&guards.division_flag_)}};
  const bool has_openmp = Real().parallel != nullptr;
  if (has_openmp) {
    targets["GOMP_parallel"] = reinterpret_cast<void*>(Parallel);
    targets["GOMP_barrier"] = reinterpret_cast<void*>(Barrier);
  }
  const std::set<std::string> imports = RedirectImports(handle, targets);
  guards.covers_parallel_kernels_ =
      !imports.contains("__kmpc_fork_call") && (has_openmp || !imports.contains("GOMP_parallel"));
  return &guards;
}

absl::Status KernelGuards::Run(absl::FunctionRef<void()> run) const {
  const absl::MutexLockMaybe lock(runs_alone_ ? &alone_ : nullptr);
  Faults faults;
  state.faults = &faults;
  absl::Status status = CatchErrors([&] {
    run();
    return absl::OkStatus();
  });
  state.faults = nullptr;
  if (faults.divided_by_zero) return InvalidArgument("ZeroDivisionError");
  if (!faults.failed_check.empty()) return InvalidArgument(Printable(faults.failed_check));
  return status;
}

}  // namespace torchd
