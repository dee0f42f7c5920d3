#pragma once

// What the daemon asks of the operating system.

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fd.h"

namespace ndtrace {

// With the pid, this names a process for as long as the machine is up. 0 if it has ended or cannot be seen.
uint64_t ProcessStartTicks(pid_t pid);

// Whether a signal or a debugger has stopped it.
bool ProcessIsSuspended(pid_t pid);

// Its parent, then that one's, and so on for a few generations.
std::vector<pid_t> ProcessAncestors(pid_t pid);

// See Manifest.clock_id.
std::string HostClockId();

std::string HostName();

void RaiseOpenFileLimit();

// Never 0 or 1, which have meanings as recording ids.
uint64_t RandomId();

absl::Status MakeFolders(const std::filesystem::path& folder);

// Makes the folder if need be, and keeps other daemons out of it while the result lives. `mode` is set on a folder
// that this call makes.
absl::StatusOr<Fd> ClaimFolder(const std::filesystem::path& folder, mode_t mode);

}  // namespace ndtrace
