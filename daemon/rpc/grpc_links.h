#pragma once

#include <memory>

#include "daemon/cluster/links.h"
#include "daemon/cluster/options.h"

namespace ndtrace {

// `options` must outlive the result.
std::unique_ptr<PeerLinks> MakeGrpcLinks(const PeerOptions& options);

}  // namespace ndtrace
