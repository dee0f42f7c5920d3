#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "base/host_list.h"
#include "proto/control.pb.h"

namespace ndtrace {

// Connections to other daemons, for one request. A method makes all its calls at once and on the calling thread, and
// returns when each has ended. `index` is a position in `endpoints`.
class PeerLinks {
 public:
  virtual ~PeerLinks() = default;

  // `make` is called just before a request is sent, and `take` as soon as its reply is seen.
  virtual void Ask(const std::vector<HostPort>& endpoints, int64_t timeout_ns,
                   const std::function<pb::PeerRequest(size_t index)>& make,
                   const std::function<void(size_t index, absl::StatusOr<pb::PeerReply>)>& take) = 0;

  // If `take` returns false, all the calls are cancelled. `end` is called once for each.
  virtual void Fetch(const std::vector<HostPort>& endpoints, int64_t timeout_ns, const pb::PeerRequest& request,
                     const std::function<bool(size_t index, pb::FetchChunk&)>& take,
                     const std::function<void(size_t index, const absl::Status&)>& end) = 0;
};

}  // namespace ndtrace
