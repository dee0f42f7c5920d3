#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/fd.h"
#include "proto/ingest.pb.h"

namespace ndtrace {

// One Ingest.Stream call over a connected socket. No method blocks for longer than it is told to, whatever the daemon
// does. Used by one thread.
class Connection {
 public:
  explicit Connection(Fd socket);
  ~Connection();

  // Handles what has happened, waiting up to `timeout_ns` for the first event. Returns the latest directive that came.
  std::optional<pb::Directive> Poll(int64_t timeout_ns);

  bool can_write() const;
  // Needs can_write().
  void Write(const std::string& serialized_batch);
  // Needs can_write(). The connection is closed() once the daemon has read everything.
  void Finish();

  bool closed() const;

 private:
  struct Call;
  std::unique_ptr<Call> call_;
};

}  // namespace ndtrace
