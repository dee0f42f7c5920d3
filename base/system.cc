#include "base/system.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <random>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// /proc/PID/stat from its third field, the state, on. Empty if the process cannot be seen.
std::istringstream StatFields(pid_t pid) {
  const Fd file(open(absl::StrCat("/proc/", pid, "/stat").c_str(), O_RDONLY | O_CLOEXEC));
  std::string line(1024, '\0');
  if (read(file.get(), line.data(), line.size()) <= 0) return {};
  // The second field is the command's name in parentheses, and may hold any character.
  return std::istringstream(line.substr(line.rfind(')') + 1));
}

// A numeric field, counted from 1 as in proc(5). 0 if the process has ended or cannot be seen.
uint64_t StatField(pid_t pid, int wanted) {
  std::istringstream fields = StatFields(pid);
  std::string field;
  if (!(fields >> field) || field == "Z" || field == "X") return 0;
  for (int number = 4; number < wanted; ++number) fields >> field;
  uint64_t value = 0;
  fields >> value;
  return value;
}

}  // namespace

uint64_t ProcessStartTicks(pid_t pid) { return StatField(pid, 22); }

bool ProcessIsSuspended(pid_t pid) {
  std::string state;
  StatFields(pid) >> state;
  return state == "T" || state == "t";
}

std::vector<pid_t> ProcessAncestors(pid_t pid) {
  constexpr size_t kMostAncestors = 8;
  std::vector<pid_t> ancestors;
  while (ancestors.size() < kMostAncestors && (pid = StatField(pid, 4)) != 0) ancestors.push_back(pid);
  return ancestors;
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

std::filesystem::path ProgramFolder() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
}

std::vector<char*> CStrings(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& each : strings) pointers.push_back(each.data());
  pointers.push_back(nullptr);
  return pointers;
}

void PrintMessage(const char* program, std::string_view message) {
  std::fprintf(stderr, "%s: %s\n", program, Printable(message).c_str());
}

void RaiseOpenFileLimit() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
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

absl::StatusOr<Fd> LockFolder(const std::filesystem::path& folder, mode_t mode) {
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

}  // namespace ndtrace
