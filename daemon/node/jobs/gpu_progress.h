#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "base/times.h"
#include "proto/records.h"

namespace ndtrace {

// Tracks which of a process's GPU work has finished, as far as one recording shows. Not thread-safe.
//
// CUPTI reports unfinished work once, at a forced flush, and never tells of its end. So such work counts as unfinished
// until its stream finishes something later.
class GpuProgress {
 public:
  // `operations` is the ledger's total.
  void Add(const pb::Activities& activities, uint64_t operations, HostTime now);

  // When work last finished. It is unknown if none has been seen to, as in a recording that began during the hang.
  std::optional<HostTime> finished_at() const { return finished_at_; }
  // The unfinished work that was launched first. Streams of which nothing was heard since the ledger's last operation
  // are left out, and with `device` those of other GPUs.
  std::optional<Activity> Earliest(uint64_t operations, std::optional<uint32_t> device = std::nullopt) const;
  size_t bytes() const { return 2 * sizeof(Stream) * unfinished_.size(); }

 private:
  struct Stream {
    Activity first;
    uint64_t operations = 0;
  };

  std::optional<HostTime> finished_at_;
  std::map<std::pair<uint32_t, uint32_t>, Stream> unfinished_;  // By device and stream.
};

}  // namespace ndtrace
