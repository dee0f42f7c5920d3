#pragma once

// What the daemon and the CLI ask of the operating system.

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fd.h"

namespace ndtrace {

// With the pid, this identifies a process until the next boot. It is 0 if the process has ended or cannot be seen.
uint64_t ProcessStartTicks(pid_t pid);

// Whether a signal or a debugger has stopped it.
bool ProcessIsSuspended(pid_t pid);

// Its parent, then that one's, and so on for a few generations.
std::vector<pid_t> ProcessAncestors(pid_t pid);

// See Manifest.clock_id.
std::string HostClockId();

std::string HostName();

// The folder of the running executable.
std::filesystem::path ProgramFolder();

// The null-terminated array that exec takes. It points into `strings`.
std::vector<char*> CStrings(std::vector<std::string>& strings);

// Writes "program: message" to stderr, with control characters escaped.
void PrintMessage(const char* program, std::string_view message);

void RaiseOpenFileLimit();

// The id is never 0 or 1, which have meanings as recording ids.
uint64_t RandomId();

absl::Status MakeFolders(const std::filesystem::path& folder);

// Makes the folder if need be, and keeps other daemons out of it while the result lives. `mode` is set on a folder
// that this call makes.
absl::StatusOr<Fd> LockFolder(const std::filesystem::path& folder, mode_t mode);

}  // namespace ndtrace
