#pragma once

#include <functional>
#include <memory>
#include <thread>

#include "daemon/node/health/readings.h"

namespace ndtrace {

// Calls a reader over and over on a thread of its own. No method waits for the reader, which may be stuck in a driver.
// The thread may therefore outlive this object, and `read` must own all that it uses. Thread-safe.
class ReaderThread {
 public:
  using Read = std::function<Readings(const HealthDemand&)>;

  ReaderThread(const char* thread_name, Read read);
  ~ReaderThread();

  // The reader is called at once if jobs or recordings have appeared.
  void SetDemand(const HealthDemand& demand);
  // What has been read since the last call, oldest first.
  std::vector<Readings> Take();
  // How long the present call of the reader has lasted; 0 between calls.
  int64_t BusyNs() const;

  // Whether any such thread is left. The process must then end with _exit, since a library's destructors could wait
  // for that thread, or free what it uses.
  static bool AnyRunning();

 private:
  struct State;

  const std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace ndtrace
