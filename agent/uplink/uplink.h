#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "agent/core/collector.h"
#include "agent/core/orders.h"
#include "agent/core/outbox.h"
#include "agent/uplink/connection.h"

namespace ndtrace {

// The thread that empties the journal, sends the outbox to the daemon whenever there is one, and passes its directives
// on.
class Uplink {
 public:
  Uplink(std::filesystem::path socket, Orders& orders, Outbox& outbox, Collector& collector)
      : socket_(std::move(socket)), orders_(orders), outbox_(outbox), collector_(collector) {}

  // Returns when the process exits.
  void Run();

 private:
  void Connect();
  // Sends until the outbox is empty, and says so, or until the deadline.
  bool Send(int64_t deadline_ns, bool heartbeat);
  void Poll(int64_t timeout_ns);
  void SayGoodbye();

  const std::filesystem::path socket_;
  Orders& orders_;
  Outbox& outbox_;
  Collector& collector_;
  std::optional<Connection> connection_;
  bool greeted_ = false;
  int64_t next_connect_ns_ = 0;
};

}  // namespace ndtrace
