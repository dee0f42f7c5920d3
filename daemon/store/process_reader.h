#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/store/block_file.h"
#include "daemon/store/definitions.h"
#include "daemon/store/device_clock.h"
#include "daemon/store/thread_roles.h"
#include "proto/records.h"
#include "proto/stack_table.h"

namespace ndtrace {

// An NVTX range, on the host.
struct Range {
  int64_t begin_ns = 0;
  int64_t duration_ns = 0;
  uint32_t thread = 0;  // 0 if it belongs to the whole process.
  uint32_t name = 0;
  bool open = false;  // It outlasted the recording.
};

struct Ledger {
  std::vector<Operation> operations;
  std::vector<PlanLaunch> plan_launches;
  std::vector<GraphNode> graph_nodes;
  std::vector<CallSite> call_sites;
  std::vector<Range> ranges;  // By beginning, outer ones first. Those that began before the recording are unknown.
  std::vector<std::string> range_names;
  Stacks stacks;  // By time.
  ThreadRoles threads;
};

// An activity on the process's monotonic clock, with its launch.
struct Work {
  int64_t start_ns;
  int64_t end_ns;
  int64_t launch_ns;  // 0 if the launch was not recorded.
  int64_t order;      // The correlation id without its wrapping: the order of launches.
  uint64_t size;
  uint64_t graph_node;
  uint32_t name;
  uint32_t device;
  uint32_t stream;
  uint32_t thread;
  uint8_t kind;
  bool unfinished;

  uint32_t correlation() const { return static_cast<uint32_t>(order); }
};

// Reads one process's segments. Damage is passed over and listed in warnings().
class ProcessReader {
 public:
  // Fails only for a newer format.
  static absl::StatusOr<ProcessReader> Open(std::span<const std::filesystem::path> segments);

  const Definitions& definitions() const { return definitions_; }
  // The recording's latest tallies, its notes, begin_ns, end_ns and the oldest segment's stored_before.
  const pb::Meta& recording() const { return recording_; }
  const DeviceClock& clock() const { return clock_; }
  // Of the kinds that have been read.
  const RecordCounts& stored() const { return stored_; }
  // How many ReadWork has left out for their times. They do not count as stored.
  uint64_t wild_activities() const { return wild_activities_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  Ledger ReadLedger();
  // Gives all activities in order of their start, a few thousand at a time, in bounded memory.
  void ReadWork(const std::function<void(std::span<const Work>)>& consume);
  // In any order, on the monotonic clock.
  void ReadApiCalls(const std::function<void(const ApiCall&)>& consume);

 private:
  struct SegmentBlock {
    size_t segment;
    Block block;
    int64_t seen_ns;  // The time of the last clock sample before it.
  };
  class LaunchWindow;

  void ReadMeta(const SegmentBlock& where, std::vector<pb::ClockSample>& samples);
  bool Read(const SegmentBlock& where, google::protobuf::MessageLite& message);
  // These give nothing of a damaged block.
  std::string ReadSerialized(const SegmentBlock& where);
  void ReadLaunches(const SegmentBlock& where, std::vector<Launch>& launches);
  void ReadDevice(const SegmentBlock& where, std::vector<Activity>& activities, std::vector<ApiCall>& calls);
  // Warns of a failure.
  bool Accept(const SegmentBlock& where, const absl::Status& status);
  void Warn(const std::string& warning);

  std::vector<BlockReader> segments_;
  std::vector<SegmentBlock> ledger_blocks_;
  std::vector<SegmentBlock> launch_blocks_;
  std::vector<SegmentBlock> device_blocks_;
  Definitions definitions_;
  ThreadRoles threads_;
  int64_t threads_named_ns_ = 0;
  pb::Meta recording_;
  DeviceClock clock_;
  RecordCounts stored_{};
  TimeRange recorded_;  // On the monotonic clock. No activity lies outside.
  uint64_t wild_activities_ = 0;
  std::vector<std::string> warnings_;
};

}  // namespace ndtrace
