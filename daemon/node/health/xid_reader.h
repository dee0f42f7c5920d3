#pragma once

#include <memory>

#include "daemon/node/health/readings.h"

namespace ndtrace {

// Waits a moment for Xids. It is apart from GpuReader, whose calls may not return after one. Like that,
// it holds NVML only while the host has jobs. Not thread-safe.
class XidReader {
 public:
  explicit XidReader(HealthSources sources);
  ~XidReader();

  Readings Read(const HealthDemand& demand);

 private:
  struct Session;

  const HealthSources sources_;
  std::unique_ptr<Session> session_;
};

}  // namespace ndtrace
