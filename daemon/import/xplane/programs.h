#pragma once

// The collectives of the compiled programs that a profile holds, each as an HloProto of xla/service/hlo.proto. A kernel
// names its program and its instruction.

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "daemon/import/trace.h"
#include "daemon/import/xplane/replica_groups.h"

namespace ndtrace::xplane {

class XlaPrograms {
 public:
  // Who takes part in a collective. Many instructions share one of these.
  struct Participants {
    ReplicaGroups groups;  // For a permutation, its pairs of source and target.
    bool permutes = false;
    const std::vector<int64_t>* devices = nullptr;  // The global id for each id in the groups. Empty if not stated.

    auto operator<=>(const Participants&) const = default;
  };
  struct Collective {
    pb::Function function = pb::FUNCTION_UNKNOWN;  // A permutation is a send.
    uint64_t bytes = 0;                            // Of its operands.
    uint8_t element_bytes = 0;
    const Participants* participants = nullptr;  // Null if unknown.
  };
  // A communication kernel outside a CUDA graph.
  struct Kernel {
    int64_t start_ns = 0;
    int64_t end_ns = 0;
    const Collective* collective = nullptr;  // Null if the profile lacks it.
    uint32_t correlation = 0;
    pb::Function function = pb::FUNCTION_UNKNOWN;  // By its name.
  };

  void Add(ProtoFile& file, uint64_t program, ProtoBytes hlo_proto);
  const Collective* Find(uint64_t program, const std::string& instruction) const;
  // The most devices that a program is assigned to.
  size_t devices() const { return most_devices_; }

 private:
  struct Assignment {
    uint64_t replicas = 0;  // 0 if not stated.
    uint64_t partitions = 0;
    const std::vector<int64_t>* devices = nullptr;
  };

  Assignment ReadAssignment(ProtoFile& file, ProtoBytes message);
  const Participants* ReadParticipants(ProtoFile& file, ProtoBytes instruction, pb::Function function,
                                       const Assignment& assignment);
  std::optional<Collective> ReadComputation(ProtoFile& file, uint64_t program, ProtoBytes computation,
                                            const Assignment& assignment,
                                            const std::map<uint64_t, Collective>& wrapped);
  void Hold(ProtoFile& file, size_t bytes);

  std::set<std::vector<int64_t>> device_lists_;
  std::set<Participants> participants_;
  std::map<std::pair<uint64_t, std::string>, Collective> collectives_;
  size_t most_devices_ = 0;
  size_t held_bytes_ = 0;
};

// Gives the rank the calls of its kernels, which are in order of launch. `job_size` is 0 unless the rank's number can
// be trusted to be its device's global id. Expanding the groups may take at most `budget` ids.
void AddXlaCalls(std::span<const XlaPrograms::Kernel> kernels, size_t job_size, int64_t budget, RankCalls& rank,
                 CountedNotes& notes);

}  // namespace ndtrace::xplane
