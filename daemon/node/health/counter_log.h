#pragma once

#include "daemon/node/health/readings.h"

namespace ndtrace {

// What a job has on this host.
struct JobOnHost {
  std::set<uint64_t> instances;
  std::set<pid_t> pids;
  std::map<std::string, int> gpus;  // By UUID, how many of its live processes say that they use it.
};

// Gathers one recording's counters in bounded memory: the longer it lasts, the fewer samples a second it keeps. It
// takes nothing of other jobs' GPUs and processes. Not thread-safe.
class CounterLog {
 public:
  void Add(const Readings& readings, const JobOnHost& job);
  // Takes it once, if it concerns a port or one of the job's GPUs.
  void AddEvent(const pb::HardwareEvent& event);
  void NoteUnread(const std::string& what) { counters_.unread.insert(what); }
  void DropBefore(HostTime time);

  HostCounters Counters() const;

 private:
  void AddSample(const Readings::Value& value, HostTime time);
  void AddOtherProcesses(const std::string& uuid, const GpuProcesses& listed, const JobOnHost& job, HostTime time);

  HostCounters counters_;
  std::map<CounterKey, int64_t> spacings_ns_;  // Of the series that have been thinned.
};

// Puts what an earlier daemon stored for the recording before `later`.
void PrependCounters(HostCounters earlier, HostCounters& later);

}  // namespace ndtrace
