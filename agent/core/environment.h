#pragma once

// The process's environment. Only the job's threads may call these, inside calls that read the environment anyway: the
// job may change it at any other time.

#include <optional>
#include <string_view>

#include "proto/records.pb.h"

namespace ndtrace {

// Empty if unset.
std::string_view Variable(std::string_view name);
std::optional<int> NumberVariable(std::string_view name);
bool FlagVariable(std::string_view name);

// Unlike setenv, it frees nothing, so a getenv on another thread stays safe.
void SetVariable(std::string_view name, std::string_view value);

struct LauncherRank {
  int rank = -1;
  int world_size = -1;
};
LauncherRank ReadLauncherRank();

// Describes this process, with a new instance id.
pb::Process DescribeProcess();

}  // namespace ndtrace
