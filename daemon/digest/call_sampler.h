#pragma once

#include <cstdint>
#include <vector>

#include "proto/digest.pb.h"

namespace ndtrace {

struct SampledCall {
  int64_t start_ns = 0;
  int64_t end_ns = 0;

  auto operator<=>(const SampledCall&) const = default;
};

// Keeps a few calls of one kernel, by which the timeline can tell whether that kernel ends together on several ranks.
//
// The ranks must keep the same calls, although they share no clock and began to record at different moments. A
// collective's ends are equally far apart on all its ranks, so each keeps the calls that ended longest after the one
// before. Those are also the calls for which some rank was late. Each comes with its successor.
class CallSampler {
 public:
  // Calls come in the order of their start.
  void Add(SampledCall call);
  void CopyTo(pb::KernelTotal& total) const;

 private:
  struct Entry {
    int64_t gap_ns;
    SampledCall call;
    SampledCall next;
  };

  std::vector<Entry> entries_;
  Entry* awaiting_next_ = nullptr;
  int64_t least_gap_ns_ = -1;  // A call must exceed this to be kept.
  int64_t last_end_ns_ = 0;
};

// In the order of their end. Empty if the sample is malformed.
std::vector<SampledCall> SampledCalls(const pb::KernelTotal& total);

}  // namespace ndtrace
