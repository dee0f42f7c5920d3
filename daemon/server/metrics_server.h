#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "base/fd.h"
#include "daemon/peer/host_list.h"

namespace ndtrace {

inline constexpr uint16_t kDefaultMetricsPort = 9437;

// Answers GET /metrics on one thread that never blocks on a client. Connections, their lives and the rate of rendering
// are all bounded.
class MetricsServer {
 public:
  // The address is numeric. Port 0 takes any that is free.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(HostPort address, std::function<std::string()> render);
  ~MetricsServer();

  const HostPort& address() const { return address_; }

 private:
  struct Connection {
    Fd fd;
    int64_t deadline_ns = 0;
    std::string request;
    std::shared_ptr<const std::string> response;
    size_t sent = 0;
  };

  MetricsServer(HostPort address, Fd listener, std::function<std::string()> render);
  void Run();
  void Accept();
  // False when it is to be closed.
  bool Advance(Connection& connection);
  std::shared_ptr<const std::string> Respond(const std::string& request);

  const HostPort address_;
  const Fd listener_;
  const std::function<std::string()> render_;
  const Fd stop_;
  std::list<Connection> connections_;  // Oldest first.
  std::shared_ptr<const std::string> cached_;
  int64_t cached_until_ns_ = 0;
  std::thread thread_;
};

}  // namespace ndtrace
