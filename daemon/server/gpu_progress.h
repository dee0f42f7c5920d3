#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "proto/records.h"

namespace ndtrace {

// What one recording shows of how far a process's GPU has come. Not thread-safe.
//
// CUPTI reports unfinished work once, at a forced flush, and never tells of its end. So such work counts as unfinished
// until its stream finishes something later.
class GpuProgress {
 public:
  // `operations` is the ledger's total.
  void Add(const pb::Activities& activities, uint64_t operations, int64_t now_ns);

  // Nothing if no work has been seen to finish, as in a recording that began during the hang.
  std::optional<int64_t> finished_ns() const { return finished_ns_; }
  // The unfinished work that was launched first. Streams of which nothing was heard since the ledger's last operation
  // are left out.
  std::optional<Activity> Earliest(uint64_t operations) const;

 private:
  struct Stream {
    Activity first;
    uint64_t operations = 0;
  };

  std::optional<int64_t> finished_ns_;
  std::map<std::pair<uint32_t, uint32_t>, Stream> unfinished_;  // By device and stream.
};

}  // namespace ndtrace
