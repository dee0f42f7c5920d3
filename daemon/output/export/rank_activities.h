#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "base/limits.h"
#include "daemon/store/kernel_kinds.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// Classifies the activities in a process's segments in the same way as one rank's digest did.
class RankActivities {
 public:
  RankActivities(const Rank& rank, const Definitions& definitions) : device_(rank.head().device()) {
    CommunicationNames names;
    for (const pb::KernelTotal& total : rank.head().kernel_totals()) {
      names.decided[rank.name(total.name())] = total.communication();
    }
    for (const std::string& name : definitions.names()) kinds_.push_back(SpanKindOf(KindOfKernel(name, names)));
  }

  // A process may drive several GPUs, and each is a rank.
  bool Contains(const Work& work) const { return std::min<uint32_t>(work.device, kMaxDevices) == device_; }
  // Always an index of Definitions::names.
  uint32_t NameOf(const Work& work) const { return work.name < kinds_.size() ? work.name : 0; }
  // Copies and memsets belong to compute spans.
  Span::Kind KindOf(const Work& work) const {
    return work.kind == pb::ACTIVITY_KERNEL ? kinds_[NameOf(work)] : Span::kCompute;
  }

 private:
  uint32_t device_;
  std::vector<Span::Kind> kinds_;
};

}  // namespace ndtrace
