#pragma once

#include <map>
#include <set>
#include <string>

#include "proto/history.pb.h"

namespace ndtrace {

// Counts how often one host and each of its GPUs was the culprit. Not thread-safe.
class HealthCounter {
 public:
  explicit HealthCounter(std::string host) : host_(std::move(host)) {}

  // The job's events before that time are passed over.
  void AddJob(const pb::JobRecord& record, int64_t since_wall_ns);
  // The latest must come first.
  void AddHardwareEvent(const pb::Event& event);

  pb::HostHealth Result() const;

 private:
  struct Counts {
    pb::HealthCounts counts;
    std::set<uint32_t> users;
  };

  // The host's have the empty name. A job may claim any GPUs, so those past a limit are counted as one.
  Counts& CountsOf(std::string_view gpu);

  const std::string host_;
  std::map<std::string, Counts, std::less<>> by_gpu_;
  std::vector<pb::Event> hardware_;
};

// Orders by how surely it is often the culprit, and then by hardware events. One of one is less sure than 40 of 50.
bool IsLessHealthy(const pb::HealthCounts& a, const pb::HealthCounts& b);

}  // namespace ndtrace
