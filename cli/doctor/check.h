#pragma once

#include <functional>
#include <string>
#include <vector>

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

std::string FormatChecks(const Checks& checks, bool json);

}  // namespace ndtrace
