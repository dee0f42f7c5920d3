#pragma once

// Turns the NVTX ranges that NCCL puts around its functions into one process's calls. A kernel belongs to the call in
// which it was launched or, in a group, to all the calls that the outermost ncclGroupEnd launches.

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "daemon/import/nsys/payloads.h"
#include "daemon/import/trace.h"

namespace ndtrace::nsys {

class NcclRanges {
 public:
  // A communication kernel outside a CUDA graph.
  struct Kernel {
    int64_t start_ns = 0;
    int64_t end_ns = 0;
    int64_t launch_ns = 0;  // 0 if the launch is not in the file.
    uint32_t thread = 0;
    uint32_t correlation = 0;
    uint32_t device = 0;
    pb::Function function = pb::FUNCTION_UNKNOWN;  // By its name.
  };

  void AddRange(std::string_view name, int64_t begin_ns, int64_t end_ns, uint32_t thread, const NcclPayload& payload,
                CountedNotes& notes);

  // Gives the process's ranks, which are listed by their GPU, their communicators and calls.
  void Finish(std::vector<Kernel> kernels, const std::map<uint32_t, RankTrace*>& ranks, CountedNotes& notes);

 private:
  enum class Kind : uint8_t { kCall, kGroupStart, kGroupEnd };
  struct Event {
    int64_t begin_ns = 0;
    int64_t end_ns = 0;
    uint64_t hash = 0;
    uint64_t bytes = 0;
    uint32_t thread = 0;
    int32_t peer = -1;
    uint8_t function = pb::FUNCTION_UNKNOWN;
    Kind kind = Kind::kCall;
  };
  struct Place {
    int rank = 0;
    int size = 0;
  };

  void AddPlace(const NcclPayload& payload);
  uint32_t CommunicatorId(RankTrace& rank, uint32_t device, uint64_t hash);
  void AddCall(const Event& event, const Kernel* kernel, const std::map<uint32_t, RankTrace*>& ranks);
  size_t JoinKernels(std::span<const Kernel> kernels, const std::map<uint32_t, RankTrace*>& ranks);

  std::deque<Event> events_;
  std::map<std::pair<uint32_t, uint64_t>, Place> places_;  // By GPU and hash.
  std::map<std::pair<uint32_t, uint64_t>, uint32_t> ids_;  // Likewise.
};

}  // namespace ndtrace::nsys
