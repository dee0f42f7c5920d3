#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/control.pb.h"

namespace ndtrace {

// One line of `doctor`.
struct Check {
  enum State { kOk, kSkipped, kWarning, kFailed };

  std::string name;
  State state = kOk;
  std::string detail;
  std::string fix;  // Every warning and failure has one.
};

using Checks = std::vector<Check>;

// Calls `probe` in a forked process, since it loads libraries that may crash or hang. Those give one failure of `name`,
// with `fix`. The caller must have no other thread.
Checks CheckInChild(const std::string& name, const std::string& fix, const std::function<Checks()>& probe);

// Loads what a job started from this environment would: the driver, CUPTI, NCCL and the agent. `own_agent` is the one
// that came with this program. The caller must have no other thread.
Checks CheckLibraries(const absl::StatusOr<std::filesystem::path>& own_agent);

// Judges the sockets, and the peers and clocks by the daemon's reply.
Checks CheckHosts(const std::filesystem::path& runtime_dir, const absl::StatusOr<pb::CheckReply>& reply);

std::string FormatChecks(const Checks& checks, bool json);

}  // namespace ndtrace
