#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "daemon/cluster/options.h"

namespace ndtrace {

// Reads ca.crt, node.crt and node.key, and checks them as a peer would, so that a fault shows on the host that has it.
absl::StatusOr<Certificates> LoadCertificates(const std::filesystem::path& folder);

}  // namespace ndtrace
