#include "daemon/analysis/hang/gpu_ranks.h"

#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/strings/str_split.h"
#include "daemon/store/rank_numbers.h"

namespace ndtrace {
namespace {

using GpuOfCommunicator = std::map<uint32_t, uint32_t>;

// Returns the new position of each operation that is kept, by its old one.
std::map<uint32_t, uint32_t> CopyOperationsOfGpu(const pb::LedgerSnapshot& whole, const GpuOfCommunicator& gpus,
                                                 uint32_t ordinal, pb::LedgerSnapshot& own) {
  own.clear_channels();
  own.clear_kinds();
  own.clear_history();
  std::vector<int> channels, kinds;  // New indices by old ones, or -1.
  for (const pb::LedgerSnapshot::Channel& channel : whole.channels()) {
    const auto gpu = gpus.find(channel.communicator());
    if (gpu == gpus.end()) own.set_partial(true);
    channels.push_back(gpu != gpus.end() && gpu->second == ordinal ? own.channels_size() : -1);
    if (channels.back() >= 0) *own.add_channels() = channel;
  }
  for (const pb::LedgerSnapshot::Kind& kind : whole.kinds()) {
    kinds.push_back(channels[kind.channel()] >= 0 ? own.kinds_size() : -1);
    if (kinds.back() >= 0) (*own.add_kinds() = kind).set_channel(channels[kind.channel()]);
  }
  std::map<uint32_t, uint32_t> positions;
  for (int position = 0; position < whole.history_size(); ++position) {
    const uint32_t call = whole.history(position);
    if (kinds[call / 2] < 0) continue;
    positions[position] = own.history_size();
    own.add_history(2 * kinds[call / 2] + (own.history().empty() ? 0 : call % 2));
  }
  return positions;
}

pb::GpuSnapshot StateOfGpu(const pb::ProcessSnapshot& process, uint32_t ordinal,
                           const std::map<uint32_t, uint32_t>& positions) {
  const auto stated = process.gpus().find(ordinal);
  pb::GpuSnapshot gpu = stated != process.gpus().end() ? stated->second : process.device();
  const auto position = gpu.has_operation() ? positions.find(gpu.operation()) : positions.end();
  gpu.clear_operation();
  if (position != positions.end()) {
    gpu.set_operation(position->second);
  } else if (stated == process.gpus().end() && gpu.state() >= pb::GpuSnapshot::COMMUNICATING) {
    gpu.Clear();  // It may be another GPU that is in that kernel.
  }
  return gpu;
}

}  // namespace

std::vector<pb::ProcessSnapshot> SplitByGpu(const pb::ProcessSnapshot& process) {
  const GpuOfCommunicator gpus =
      GpusOfSeveralRanks(std::vector(process.communicators().pointer_begin(), process.communicators().pointer_end()));
  std::set<uint32_t> ordinals;
  for (const auto& [communicator, ordinal] : gpus) ordinals.insert(ordinal);
  const std::vector<std::string> uuids = absl::StrSplit(process.gpu(), ',');
  std::vector<pb::ProcessSnapshot> ranks;
  for (const uint32_t ordinal : ordinals) {
    pb::ProcessSnapshot& own = ranks.emplace_back(process);
    own.clear_gpus();
    own.clear_communicators();
    if (uuids.size() == ordinals.size()) own.set_gpu(uuids[ranks.size() - 1]);
    for (const pb::Communicator& each : process.communicators()) {
      if (each.has_device() && each.device() == ordinal) *own.add_communicators() = each;
    }
    *own.mutable_device() =
        StateOfGpu(process, ordinal, CopyOperationsOfGpu(process.ledger(), gpus, ordinal, *own.mutable_ledger()));
  }
  return ranks;
}

}  // namespace ndtrace
