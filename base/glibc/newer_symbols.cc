// What glibc gained after 2.28, as far as ndtrace and the archives that it links refer to it. The build compiles
// against the system's headers and links against glibc 2.28, so a symbol that is in neither that nor this file fails
// the link.
//
// Every definition is hidden: it serves only the binary that it is linked into, and never the job.

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>

// Defines the symbol `name` through a function of another name, which the system's headers neither declare nor
// redirect.
#define NDT_PROVIDE(result, name, ...)                                          \
  [[gnu::visibility("hidden")]] result Provided_##name(__VA_ARGS__) asm(#name); \
  result Provided_##name(__VA_ARGS__)

namespace ndtrace::glibc {
namespace {

// The running glibc's own functions, which do better than ours can. Null if it is too old, and until they are looked
// up.
int (*own_find_object)(void*, dl_find_object*) = nullptr;
int (*own_clock_wait)(pthread_cond_t*, pthread_mutex_t*, clockid_t, const timespec*) = nullptr;

// At load time, since dlsym takes the loader's lock, which a thread that unwinds or waits must not need.
[[gnu::constructor(101)]] void LookUpOwnFunctions() {
  own_find_object = reinterpret_cast<decltype(own_find_object)>(dlsym(RTLD_DEFAULT, "_dl_find_object"));
  own_clock_wait = reinterpret_cast<decltype(own_clock_wait)>(dlsym(RTLD_DEFAULT, "pthread_cond_clockwait"));
  if (own_find_object == nullptr || own_clock_wait == nullptr) dlerror();  // The job must not find our error there.
}

struct ObjectSearch {
  uintptr_t address;
  dl_find_object* result;
};

int DescribeIfItHoldsAddress(dl_phdr_info* object, size_t /*size*/, void* argument) {
  const ObjectSearch& search = *static_cast<ObjectSearch*>(argument);
  uintptr_t start = UINTPTR_MAX;
  uintptr_t end = 0;
  uintptr_t unwind_table = 0;
  bool holds = false;
  for (int i = 0; i < object->dlpi_phnum; ++i) {
    const ElfW(Phdr)& segment = object->dlpi_phdr[i];
    const uintptr_t address = object->dlpi_addr + segment.p_vaddr;
    if (segment.p_type == PT_GNU_EH_FRAME) unwind_table = address;
    if (segment.p_type != PT_LOAD) continue;
    holds |= search.address - address < segment.p_memsz;
    start = std::min(start, address);
    end = std::max(end, address + segment.p_memsz);
  }
  if (!holds) return 0;
  *search.result = {};
  search.result->dlfo_map_start = reinterpret_cast<void*>(start);
  search.result->dlfo_map_end = reinterpret_cast<void*>(end);
  search.result->dlfo_eh_frame = reinterpret_cast<void*>(unwind_table);
  return 1;
}

__int128_t Nanoseconds(const timespec& time) { return __int128_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec; }

__int128_t NowNs(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return Nanoseconds(now);
}

// Old kernels and some sandboxes lack getrandom.
ssize_t ReadRandomBytes(void* bytes, size_t size) {
  const ssize_t count = getrandom(bytes, size, 0);
  if (count >= 0 || errno == EINTR) return count;
  const int file = open("/dev/urandom", O_RDONLY | O_CLOEXEC);
  if (file < 0) return -1;
  const ssize_t count_read = read(file, bytes, size);
  close(file);
  return count_read;
}

}  // namespace

// 2.30.

NDT_PROVIDE(pid_t, gettid) { return syscall(SYS_gettid); }

// An old glibc can wait only by the wall clock. If that jumps ahead, the wait ends as a spurious wake-up; if it jumps
// back, the wait lasts that much longer.
NDT_PROVIDE(int, pthread_cond_clockwait, pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
            const timespec* until) {
  if (own_clock_wait != nullptr) return own_clock_wait(condition, mutex, clock, until);
  if (clock == CLOCK_REALTIME) return pthread_cond_timedwait(condition, mutex, until);
  if (clock != CLOCK_MONOTONIC) return EINVAL;
  constexpr int64_t kSecondNs = 1'000'000'000;
  const __int128_t left_ns = std::clamp<__int128_t>(Nanoseconds(*until) - NowNs(clock), 0, 86'400 * kSecondNs);
  const auto wall_ns = static_cast<int64_t>(NowNs(CLOCK_REALTIME) + left_ns);
  const timespec wall{.tv_sec = wall_ns / kSecondNs, .tv_nsec = wall_ns % kSecondNs};
  const int result = pthread_cond_timedwait(condition, mutex, &wall);
  return result == ETIMEDOUT && NowNs(clock) < Nanoseconds(*until) ? 0 : result;
}

// 2.32. Zero means that there may be several threads, which is always safe.
[[gnu::visibility("hidden")]] extern char single_threaded asm("__libc_single_threaded");
char single_threaded = 0;

// 2.35. libgcc's unwinder finds each frame's tables by it, and does not read the link map, which is left null.
NDT_PROVIDE(int, _dl_find_object, void* address, dl_find_object* result) {
  if (own_find_object != nullptr) return own_find_object(address, result);
  ObjectSearch search{reinterpret_cast<uintptr_t>(address), result};
  return dl_iterate_phdr(DescribeIfItHoldsAddress, &search) != 0 ? 0 : -1;
}

// 2.36. Like glibc's, these abort if the kernel gives no randomness.

NDT_PROVIDE(void, arc4random_buf, void* bytes, size_t size) {
  for (size_t filled = 0; filled < size;) {
    const ssize_t count = ReadRandomBytes(static_cast<char*>(bytes) + filled, size - filled);
    if (count > 0) {
      filled += count;
    } else if (errno != EINTR) {
      std::abort();
    }
  }
}

NDT_PROVIDE(uint32_t, arc4random) {
  uint32_t value = 0;
  Provided_arc4random_buf(&value, sizeof value);
  return value;
}

// 2.38. Its headers send these functions to C23's forms, which differ from the old ones only in reading "0b" as a
// prefix.

#define NDT_PROVIDE_C23_CONVERSION(result, name)                        \
  result Old_##name(const char* text, char** end, int base) asm(#name); \
  NDT_PROVIDE(result, __isoc23_##name, const char* text, char** end, int base) { return Old_##name(text, end, base); }

NDT_PROVIDE_C23_CONVERSION(int64_t, strtol)
NDT_PROVIDE_C23_CONVERSION(int64_t, strtoll)
NDT_PROVIDE_C23_CONVERSION(uint64_t, strtoul)
NDT_PROVIDE_C23_CONVERSION(uint64_t, strtoull)

int Old_vsscanf(const char* text, const char* format, va_list arguments) asm("__isoc99_vsscanf");
int Old_vfscanf(FILE* file, const char* format, va_list arguments) asm("__isoc99_vfscanf");

NDT_PROVIDE(int, __isoc23_sscanf, const char* text, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int count = Old_vsscanf(text, format, arguments);
  va_end(arguments);
  return count;
}

NDT_PROVIDE(int, __isoc23_fscanf, FILE* file, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int count = Old_vfscanf(file, format, arguments);
  va_end(arguments);
  return count;
}

}  // namespace ndtrace::glibc
