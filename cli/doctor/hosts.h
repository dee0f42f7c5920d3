#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "cli/doctor/check.h"
#include "proto/control.pb.h"

namespace ndtrace {

// Judges the sockets, and the peers and clocks by the daemon's reply.
Checks CheckHosts(const std::filesystem::path& runtime_dir, const absl::StatusOr<pb::CheckReply>& reply);

}  // namespace ndtrace
