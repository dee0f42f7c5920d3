#include "agent/stacks/own_python.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "agent/core/loaded_object.h"
#include "base/status.h"

namespace ndtrace::stacks {
namespace {

constexpr uint32_t kPython310Final = 0x030a00f0;

// Gives each mapping's address and file, which is its offset, device and inode, until `visit` returns true.
void FindMapping(pid_t pid, absl::FunctionRef<bool(uintptr_t, const std::string&)> visit) {
  std::ifstream maps(absl::StrCat("/proc/", pid, "/maps"));
  for (std::string line; std::getline(maps, line);) {
    const std::vector<absl::string_view> words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    uintptr_t address = 0;
    if (words.size() < 5 || !absl::SimpleHexAtoi(words[0].substr(0, words[0].find('-')), &address)) return;
    if (visit(address, absl::StrCat(words[2], " ", words[3], " ", words[4]))) return;
  }
}

}  // namespace

absl::StatusOr<OwnPython> FindOwnPython() {
  OwnPython python;
  uint32_t version = 0;
  ForEachLoadedObject([&](const LoadedObject& object) {
    if (python.runtime != 0) return;
    python.runtime = reinterpret_cast<uintptr_t>(object.FindExport("_PyRuntime"));
    if (python.runtime == 0) return;
    python.code_type = reinterpret_cast<uintptr_t>(object.FindExport("PyCode_Type"));
    python.this_thread_state = reinterpret_cast<void* (*)()>(object.FindExport("PyGILState_GetThisThreadState"));
    void* const public_name = object.FindExport("Py_IsFinalizing");  // From 3.13.
    python.is_finalizing =
        reinterpret_cast<int (*)()>(public_name ? public_name : object.FindExport("_Py_IsFinalizing"));
    python.object_begin = object.begin();
    // Py_Version came with 3.11, and Py_NewRef with 3.10.
    if (const void* stated = object.FindExport("Py_Version")) {
      version = *static_cast<const uint64_t*>(stated);
    } else if (object.FindExport("Py_NewRef") != nullptr) {
      version = kPython310Final;
    }
  });
  if (python.runtime == 0) return absl::NotFoundError("the process runs no CPython");
  ProcessMemory memory(getpid());
  if (!memory.Read<char>(python.runtime))
    return absl::PermissionDeniedError("the sandbox forbids process_vm_readv, by which Python's stacks are read");
  NDT_ASSIGN_OR_RETURN(python.layout, LayoutOf(version, python.runtime, memory));
  return python;
}

std::optional<Python> FindPythonIn(pid_t descendant, const OwnPython& own) {
  std::string file;
  FindMapping(getpid(), [&](uintptr_t address, const std::string& mapped) {
    if (address == own.object_begin) file = mapped;
    return !file.empty();
  });
  std::optional<Python> found;
  FindMapping(descendant, [&](uintptr_t address, const std::string& mapped) {
    const uintptr_t shift = address - own.object_begin;
    if (mapped == file) found = Python{own.layout, own.runtime + shift, own.code_type + shift};
    return found.has_value();
  });
  return found;
}

uint32_t ThreadIdOf(uintptr_t pthread, Memory& memory) {
  // glibc keeps the id in the structure that a pthread_t points to, at a place that it does not publish. Before that
  // place are only pointers and zeros, so it is where the calling thread has its own.
  static const size_t offset = [] {
    constexpr size_t kSearchedBytes = 1024;
    const auto* own = reinterpret_cast<const pid_t*>(pthread_self());
    size_t index = 0;
    while (index < kSearchedBytes / sizeof *own && own[index] != gettid()) index += sizeof(void*) / sizeof *own;
    return index * sizeof *own;
  }();
  return std::max(memory.Read<pid_t>(pthread + offset).value_or(0), 0);
}

}  // namespace ndtrace::stacks
