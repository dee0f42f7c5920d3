#include "daemon/server/system.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <random>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"

namespace ndtrace {

uint64_t ProcessStartTicks(pid_t pid) {
  const Fd file(open(absl::StrCat("/proc/", pid, "/stat").c_str(), O_RDONLY | O_CLOEXEC));
  std::string line(1024, '\0');
  if (read(file.get(), line.data(), line.size()) <= 0) return 0;
  // The second field is the command's name in parentheses, and may hold any character.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string field;
  if (!(fields >> field) || field == "Z" || field == "X") return 0;
  constexpr int kStartTimeField = 22;
  for (int number = 4; number < kStartTimeField; ++number) fields >> field;
  uint64_t ticks = 0;
  fields >> ticks;
  return ticks;
}

std::string HostClockId() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return absl::StrCat(boot, "/", TimeNamespaceOffsetNs());
}

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

uint64_t RandomId() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>(2)(source);
}

absl::Status MakeFolders(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot make the folder ", folder.string()));
  return absl::OkStatus();
}

absl::StatusOr<Fd> ClaimFolder(const std::filesystem::path& folder, mode_t mode) {
  if (access(folder.c_str(), F_OK) != 0) {
    NDT_RETURN_IF_ERROR(MakeFolders(folder));
    if (chmod(folder.c_str(), mode) != 0) return absl::ErrnoToStatus(errno, folder.string());
  }
  // A file that only the owner can open: anyone who can read a folder could hold a lock on it.
  const std::filesystem::path path = folder / (mode == S_IRWXU ? "state.lock" : "ndtraced.lock");
  Fd lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock.valid()) return absl::ErrnoToStatus(errno, absl::StrCat("cannot write in ", folder.string()));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    return absl::AlreadyExistsError(absl::StrCat("another ndtraced is already using ", folder.string()));
  }
  return lock;
}

absl::Status DigestInChild(const std::filesystem::path& part, uint64_t memory_mib) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  const Fd output(ends[0]);
  Fd input(ends[1]);
  const std::string limit = absl::StrCat(memory_mib);
  const std::array<const char*, 5> arguments = {"ndtraced", kDigestCommand, limit.c_str(), part.c_str(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.get(), STDERR_FILENO);
  pid_t child = 0;
  const int error =
      posix_spawn(&child, "/proc/self/exe", &actions, nullptr, const_cast<char**>(arguments.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot start the process that makes digests");
  close(input.Release());

  std::string message;
  std::array<char, 512> buffer{};
  for (ssize_t size = 0; (size = read(output.get(), buffer.data(), buffer.size())) > 0;) {
    if (message.size() < buffer.size()) message.append(buffer.data(), size);
  }
  int result = 0;
  if (waitpid(child, &result, 0) != child) return absl::ErrnoToStatus(errno, "lost the process that makes digests");
  if (WIFEXITED(result) && WEXITSTATUS(result) == 0) return absl::OkStatus();
  if (WIFEXITED(result)) return absl::InternalError(absl::StripAsciiWhitespace(message));
  return absl::ResourceExhaustedError(absl::StrCat("the process that makes digests died of signal ", WTERMSIG(result),
                                                   "; it may need more than --digest-memory-mib ", memory_mib));
}

}  // namespace ndtrace
