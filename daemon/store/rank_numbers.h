#pragma once

// Gives a job's processes, and the GPUs of a process that drives several, their global ranks.

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/ranks.h"
#include "proto/records.pb.h"

namespace ndtrace {

// What is known of a process, or of one of its GPUs.
struct RankEvidence {
  std::optional<int> launcher_rank;  // The process's.
  int gpu = 0;                       // Its place among the process's GPUs,
  int gpus = 1;                      // and their number.
  std::vector<const pb::Communicator*> communicators;
};

struct NumberedRank {
  GlobalRank rank = kNoRank;
  std::string_view source;  // "launcher", "communicators" or "order".
};

// The launcher's ranks hold unless it counted something else: processes with several GPUs, or tasks whose workers have
// all inherited one number. The widest communicator that all are in then gives the ranks, or else their order does.
std::vector<NumberedRank> NumberRanks(std::span<const RankEvidence> all);

// The GPU of each communicator, by its id, if the process is several ranks: if it communicates on more than one GPU,
// as JAX's processes do. Empty otherwise.
std::map<uint32_t, uint32_t> GpusOfSeveralRanks(std::span<const pb::Communicator* const> communicators);

}  // namespace ndtrace
