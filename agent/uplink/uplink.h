#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "agent/core/collector.h"
#include "agent/core/control_state.h"
#include "agent/core/outbox.h"
#include "agent/uplink/connection.h"

namespace ndtrace {

// The thread that empties the journal, sends the outbox to the daemon whenever there is one, and passes its directives
// on.
class Uplink {
 public:
  Uplink(std::filesystem::path socket, ControlState& control, Outbox& outbox, Collector& collector)
      : socket_(std::move(socket)), control_(control), outbox_(outbox), collector_(collector) {}

  // Returns when the process exits.
  void Run();

 private:
  void Connect();
  // Sends until the outbox is empty or the deadline passes. Returns whether it is empty.
  bool Send(int64_t deadline_ns, bool heartbeat);
  void Poll(int64_t timeout_ns);
  void FlushAndDisconnect();

  const std::filesystem::path socket_;
  ControlState& control_;
  Outbox& outbox_;
  Collector& collector_;
  std::optional<Connection> connection_;
  bool sent_hello_ = false;
  int64_t next_connect_ns_ = 0;
};

}  // namespace ndtrace
