#pragma once

#include <functional>
#include <memory>

#include "base/host_list.h"

namespace ndtrace {

inline constexpr uint16_t kDefaultMetricsPort = 9437;

// Answers GET /metrics until it is destroyed. The number of connections, the size of a request, the time that a client
// may take and the rate of rendering are all bounded, and idle clients cannot keep others out.
class MetricsServer {
 public:
  // The address is numeric. Port 0 takes any that is free. `render` is called by one thread at a time.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const HostPort& address,
                                                              std::function<std::string()> render);
  virtual ~MetricsServer() = default;

  virtual HostPort address() const = 0;
};

}  // namespace ndtrace
