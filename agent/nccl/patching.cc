#include "agent/nccl/patching.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "agent/core/environment.h"
#include "agent/core/journal.h"
#include "agent/nccl/wrappers.h"

// Returns ndtrace_before_dlsym's answer if it has one. Otherwise it jumps to dlsym with the caller's return address,
// by which the loader resolves RTLD_NEXT and RTLD_DEFAULT.
extern "C" [[gnu::visibility("hidden")]] void* ndtrace_dlsym(void* library, const char* name);
asm(R"(
  .pushsection .text
  .balign 16
  .globl ndtrace_dlsym
  .hidden ndtrace_dlsym
  .type ndtrace_dlsym, %function
ndtrace_dlsym:
  .cfi_startproc
)"
#ifdef __aarch64__
    R"(
  hint 34  // bti c
  stp x29, x30, [sp, -32]!
  .cfi_adjust_cfa_offset 32
  .cfi_rel_offset x29, 0
  .cfi_rel_offset x30, 8
  mov x29, sp
  stp x0, x1, [sp, 16]
  bl ndtrace_before_dlsym
  mov x9, x0
  ldp x0, x1, [sp, 16]
  ldp x29, x30, [sp], 32
  .cfi_adjust_cfa_offset -32
  .cfi_restore x29
  .cfi_restore x30
  cbnz x9, 1f
  b dlsym
1:
  mov x0, x9
  ret
)"
#else
    R"(
  endbr64
  sub $24, %rsp
  .cfi_adjust_cfa_offset 24
  mov %rdi, (%rsp)
  mov %rsi, 8(%rsp)
  call ndtrace_before_dlsym
  mov (%rsp), %rdi
  mov 8(%rsp), %rsi
  add $24, %rsp
  .cfi_adjust_cfa_offset -24
  test %rax, %rax
  jnz 1f
  jmp dlsym@PLT
1:
  ret
)"
#endif
    R"(
  .cfi_endproc
  .size ndtrace_dlsym, . - ndtrace_dlsym
  .popsection
)");

namespace ndtrace::nccl {
namespace {

constexpr int kOldestWrapped = 21800;
// From this version on, the plugin is told of the calls itself.
constexpr int kFirstWithCallEvents = 22800;

// These load no caller of NCCL, and are best left as they are.
constexpr std::string_view kUnpatched[] = {"libcuda.so", "libnvidia-", "libcupti.", "libnccl",
                                           "libc.so",    "libdl.so",   "ld-linux",  "libpthread.so"};

// How many objects the loader has ever loaded and unloaded.
using LoadCounts = std::pair<uint64_t, uint64_t>;

// Calls `action` while the loader can neither add to its list of objects nor take from it.
void WithLoaderLocked(absl::FunctionRef<void(LoadCounts)> action) {
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* argument) {
        try {
          (*static_cast<decltype(action)*>(argument))({info->dlpi_adds, info->dlpi_subs});
        } catch (const std::exception&) {
          journal.nccl.problem = "the agent ran out of memory while it wrapped NCCL's calls";
        }
        return 1;
      },
      &action);
}

class Patcher {
 public:
  Patcher(bool always_calls, OtherPatch other_patch) : always_calls_(always_calls), other_patch_(other_patch) {}

  void PatchNewLibraries() {
    // An object is listed before it is relocated. dladdr waits for any load that is under way, so if no other has begun
    // since, all are whole. A thread that loads meanwhile comes here itself, at its next dlsym.
    constexpr int kTries = 4;
    std::string library;
    bool done = getpid() != pid_;  // After a fork, the loader's locks may be held for ever.
    for (int attempt = 0; attempt < kTries && !done; ++attempt) {
      LoadCounts before;
      WithLoaderLocked([&](LoadCounts counts) {
        const std::lock_guard lock(mutex_);
        done = (before = counts) == patched_at_;
      });
      if (done) break;
      Dl_info ignored{};
      dladdr(this, &ignored);
      WithLoaderLocked([&](LoadCounts counts) {
        const std::lock_guard lock(mutex_);
        if ((done = counts == before)) library = PatchAll(counts);
      });
    }
    // The wrappers keep pointing into it.
    if (!library.empty()) dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  }

  const Wrapper* FindWrapper(std::string_view name) const {
    if (!has_wrappers_.load(std::memory_order_acquire)) return nullptr;
    const auto found = std::ranges::find(wrappers_, name, &Wrapper::name);
    return found != wrappers_.end() ? &*found : nullptr;
  }

 private:
  static bool IsNccl(const LoadedObject& object) { return object.FindExport("ncclAllReduce") != nullptr; }

  // Returns NCCL's path if it was wrapped just now.
  std::string PatchAll(LoadCounts counts) {
    int copies = 0;
    ForEachLoadedObject([&](const LoadedObject& object) { copies += IsNccl(object); });
    std::string library;
    if (copies > 0 && !std::exchange(has_seen_nccl_, true)) {
      ForEachLoadedObject([&](const LoadedObject& object) {
        if (IsNccl(object) && Wrap(object, copies)) library = object.path();
      });
      patched_.clear();
    }
    if (counts.second != patched_at_.second) patched_.clear();  // Another object may have an unloaded one's address.
    ForEachLoadedObject([&](const LoadedObject& object) {
      if (patched_.insert(object.begin()).second) Patch(object, /*has_one_nccl=*/copies == 1);
    });
    patched_at_ = counts;
    return library;
  }

  bool Wrap(const LoadedObject& nccl, int copies) {
    int version = 0;
    const auto get_version = reinterpret_cast<int (*)(int*)>(nccl.FindExport("ncclGetVersion"));
    if (get_version != nullptr && get_version(&version) == 0) journal.nccl.version = version;
    if (copies > 1) {
      journal.nccl.problem = "several libraries export NCCL's functions, so its calls are not wrapped";
    } else if (version < kOldestWrapped) {
      journal.nccl.problem = "NCCL is older than 2.18, so its calls are not wrapped";
    } else {
      const bool all_calls = always_calls_ || version < kFirstWithCallEvents;
      wrappers_ = PrepareWrappers([&](std::string_view name) { return nccl.FindExport(name); }, version, all_calls);
      has_wrappers_.store(true, std::memory_order_release);
      journal.nccl.calls_are_wrapped = all_calls && !wrappers_.empty();
    }
    return !wrappers_.empty();
  }

  void Patch(const LoadedObject& object, bool has_one_nccl) const {
    const auto is_named = [&](std::string_view prefix) { return object.file_name().starts_with(prefix); };
    if (object.Contains(reinterpret_cast<void*>(&ndtrace_dlsym)) || std::ranges::any_of(kUnpatched, is_named)) return;
    object.ForEachImport([&](const LoadedObject::Import& import) {
      void* const target = std::atomic_ref(*import.slot).load(std::memory_order_relaxed);
      // Until its first call, a slot points to a stub in the object itself.
      const bool unbound = object.Contains(target);
      if (std::strcmp(import.name, "dlsym") == 0) {
        if (target == dlsym_ || unbound) object.Write(import.slot, reinterpret_cast<void*>(&ndtrace_dlsym));
      } else if (const Wrapper* wrapper = std::strncmp(import.name, "nccl", 4) ? nullptr : FindWrapper(import.name)) {
        if ((target == wrapper->original || (unbound && has_one_nccl)) && !object.Write(import.slot, wrapper->wrapper))
          journal.nccl.problem = "the system forbids the change of memory that wraps NCCL's calls";
      } else {
        other_patch_(object, import);
      }
    });
  }

  const pid_t pid_ = getpid();
  const bool always_calls_;
  const OtherPatch other_patch_;
  void* const dlsym_ = dlsym(RTLD_DEFAULT, "dlsym");
  std::atomic<bool> has_wrappers_ = false;
  std::span<const Wrapper> wrappers_;  // Constant once there are any.

  // Only taken inside the loader's lock, so nobody ever waits for it.
  std::mutex mutex_;
  bool has_seen_nccl_ = false;
  LoadCounts patched_at_;
  absl::flat_hash_set<uintptr_t> patched_;  // By address.
};

constinit std::atomic<Patcher*> patcher{nullptr};

}  // namespace

void BeginPatching(OtherPatch other_patch) {
  const std::string_view source = Variable("NDTRACE_NCCL_SOURCE");
  if (source == "plugin") {
    journal.nccl.problem = "NDTRACE_NCCL_SOURCE is `plugin`, so NCCL's calls are not wrapped";
    return;
  }
  if (!source.empty() && source != "auto" && source != "calls")
    journal.nccl.problem = "NDTRACE_NCCL_SOURCE was ignored, as it is none of `auto`, `plugin` and `calls`";
  patcher = new Patcher(source == "calls", other_patch);
  PatchNewLibraries();
}

void PatchNewLibraries() noexcept {
  // An allocator that stands in for malloc may call dlsym.
  static constinit thread_local bool patching = false;
  if (patcher == nullptr || std::exchange(patching, true)) return;
  const absl::Cleanup restore = [error = errno] { errno = error, patching = false; };
  patcher.load()->PatchNewLibraries();
}

extern "C" [[gnu::used, gnu::visibility("hidden")]] void* ndtrace_before_dlsym(void* library, const char* name) {
  PatchNewLibraries();
  const Wrapper* wrapper = name != nullptr && library != RTLD_NEXT ? patcher.load()->FindWrapper(name) : nullptr;
  return wrapper != nullptr && dlsym(library, name) == wrapper->original ? wrapper->wrapper : nullptr;
}

}  // namespace ndtrace::nccl
