#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/store/kernel_kinds.h"
#include "proto/snapshot.pb.h"

namespace ndtrace {

// A daemon calls a GPU stuck if it is in a kernel that the daemon does not know to communicate. This gives the snapshot
// with those GPUs marked as communicating whose kernel is among `names`, or behaves as if it were: several ranks are in
// it, and there is a rank that waits for nobody. It gives nothing if that changes nothing.
std::optional<pb::JobSnapshot> WithKernelWaitsMarked(const pb::JobSnapshot& snapshot, const CommunicationNames& names,
                                                     std::vector<std::string>& warnings);

}  // namespace ndtrace
