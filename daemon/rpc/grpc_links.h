#pragma once

#include <memory>

#include "daemon/cluster/fan_out.h"

namespace ndtrace {

// `options` must outlive the result.
std::unique_ptr<PeerLinks> MakeGrpcLinks(const PeerOptions& options);

}  // namespace ndtrace
