// Preloaded, it makes the disk seem frozen while the file FAKE_DISK_FROZEN exists, and full while FAKE_DISK_FULL does.
#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

namespace {

bool Exists(const char* variable) {
  const char* path = std::getenv(variable);
  return path != nullptr && access(path, F_OK) == 0;
}

void AwaitThaw() {
  while (Exists("FAKE_DISK_FROZEN")) usleep(10'000);
}

}  // namespace

extern "C" {

ssize_t pwrite(int fd, const void* data, size_t size, off_t offset) {
  static const auto real = reinterpret_cast<decltype(&pwrite)>(dlsym(RTLD_NEXT, __func__));
  AwaitThaw();
  if (!Exists("FAKE_DISK_FULL")) return real(fd, data, size, offset);
  errno = ENOSPC;
  return -1;
}

int utimensat(int folder, const char* path, const timespec times[2], int flags) noexcept {
  static const auto real = reinterpret_cast<decltype(&utimensat)>(dlsym(RTLD_NEXT, __func__));
  AwaitThaw();
  return real(folder, path, times, flags);
}

}  // extern "C"
