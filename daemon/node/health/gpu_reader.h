#pragma once

#include <memory>

#include "daemon/node/health/readings.h"

namespace ndtrace {

// Reads every GPU's counters and processes. It holds NVML only while the host has jobs, so that an idle host's GPUs can
// be reset. Not thread-safe.
class GpuReader {
 public:
  explicit GpuReader(HealthSources sources);
  ~GpuReader();

  Readings Read(const HealthDemand& demand);

 private:
  struct Session;

  const HealthSources sources_;
  std::unique_ptr<Session> session_;
};

}  // namespace ndtrace
