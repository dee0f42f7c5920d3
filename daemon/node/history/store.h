#pragma once

#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "daemon/node/history/database.h"

namespace ndtrace {

// Keeps a HistoryDatabase on a thread of its own, so that no caller waits long for the disk. Rows wait in a bounded
// queue until they are written, and can be read from there. A damaged file is set aside, and a new one begun.
// Thread-safe.
class HistoryStore {
 public:
  struct Limits {
    size_t queue_bytes = size_t{16} << 20;
    int64_t disk_wait_ns = 5 * kSecond;  // For a read. The disk counts as stuck after that.
  };
  struct State {
    std::string problem;  // Why rows cannot be written now.
    uint64_t lost_rows = 0;
    uint64_t damaged_files = 0;
    size_t queued_rows = 0;
  };

  HistoryStore(const std::filesystem::path& file, const HistoryOptions& options, const Limits& limits);
  // Waits a moment for the queue to be written, and leaves the thread behind if the disk is stuck.
  ~HistoryStore();

  // If the queue is full, the row is lost, and counted.
  void Put(HistoryRow row) const;
  // Gives the queued rows and then the stored ones, each newest first. `visit` must do no I/O. Returns why the answer
  // is not whole, or nothing.
  std::string Read(const RowFilter& filter, const RowVisitor& visit) const;
  // The latest jobs that earlier daemons left, newest first. It is null until the first attempt to read them has ended
  // or is overdue.
  std::shared_ptr<const std::vector<HistoryRow>> EarlierJobs() const;
  State state() const;

 private:
  class Worker;

  const std::shared_ptr<Worker> worker_;
  std::thread thread_;
};

}  // namespace ndtrace
