#pragma once

#include <memory>

#include "daemon/peer/links.h"
#include "daemon/peer/options.h"

namespace ndtrace {

// `options` must outlive the result.
std::unique_ptr<PeerLinks> MakeGrpcLinks(const PeerOptions& options);

}  // namespace ndtrace
