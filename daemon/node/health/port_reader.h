#pragma once

#include "daemon/node/health/readings.h"

namespace ndtrace {

// Reads the InfiniBand ports and the physical network interfaces from sysfs, once they have been up. Not thread-safe.
class PortReader {
 public:
  explicit PortReader(HealthSources sources) : sysfs_(std::move(sources.sysfs)) {}

  Readings Read(const HealthDemand& demand);

 private:
  struct Port;
  struct History {
    bool up = true;
    bool slow = false;
    int64_t best_rate_mbps = 0;
    std::optional<int64_t> downs;
    std::map<std::string, int64_t> errors;  // By file.
  };

  void ReadInfinibandPort(const std::string& device, const std::string& number, Readings& readings);
  void ReadInterface(const std::string& name, Readings& readings);
  bool Follows(const std::string& name, bool up) const;
  void Add(const Port& port, Readings& readings);

  const std::filesystem::path sysfs_;
  std::map<std::string, History> histories_;
};

}  // namespace ndtrace
