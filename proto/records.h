#pragma once

// The records of records.proto as rows. Their fields are described there.

#include <array>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "proto/columns.h"
#include "proto/records.pb.h"

namespace ndtrace {

struct Activity {
  int64_t start = 0;
  int64_t duration = 0;
  uint8_t kind = 0;
  uint32_t name = 0;
  uint32_t device = 0;
  uint32_t stream = 0;
  uint32_t correlation = 0;
  uint64_t size = 0;
  uint64_t graph_node = 0;
  bool unfinished = false;

  using Self = Activity;
  using Columns = pb::Activities;
  static void Visit(auto& columns, auto visit) {
    NDT_DELTA_COLUMN(start);
    NDT_COLUMN(duration);
    NDT_COLUMN(kind);
    NDT_COLUMN(name);
    NDT_COLUMN(device);
    NDT_COLUMN(stream);
    NDT_DELTA_COLUMN(correlation);
    NDT_COLUMN(size);
    NDT_DELTA_COLUMN(graph_node);
    NDT_COLUMN(unfinished);
  }
};

struct ApiCall {
  int64_t start = 0;
  int64_t duration = 0;
  uint32_t name = 0;
  uint32_t thread = 0;
  uint32_t correlation = 0;

  using Self = ApiCall;
  using Columns = pb::ApiCalls;
  static void Visit(auto& columns, auto visit) {
    NDT_DELTA_COLUMN(start);
    NDT_COLUMN(duration);
    NDT_COLUMN(name);
    NDT_COLUMN(thread);
    NDT_DELTA_COLUMN(correlation);
  }
};

struct Launch {
  int64_t time_ns = 0;
  uint32_t thread = 0;
  uint32_t correlation = 0;

  using Self = Launch;
  using Columns = pb::Launches;
  static void Visit(auto& columns, auto visit) {
    NDT_DELTA_COLUMN(time_ns);
    NDT_COLUMN(thread);
    NDT_DELTA_COLUMN(correlation);
  }
};

struct Operation {
  int64_t time_ns = 0;
  uint32_t communicator = 0;
  uint8_t function = 0;
  uint16_t flags = 0;
  uint64_t sequence = 0;
  uint64_t bytes = 0;
  uint8_t element_bytes = 0;
  int32_t peer = -1;
  uint8_t algorithm = 0;
  uint8_t protocol = 0;
  uint32_t thread = 0;
  uint32_t correlation = 0;
  uint32_t plan = 0;
  uint32_t group = 0;
  uint32_t graph_place = 0;

  using Self = Operation;
  using Columns = pb::Operations;
  static void Visit(auto& columns, auto visit) {
    NDT_DELTA_COLUMN(time_ns);
    NDT_COLUMN(communicator);
    NDT_COLUMN(function);
    NDT_COLUMN(flags);
    NDT_COLUMN(sequence);
    NDT_COLUMN(bytes);
    NDT_COLUMN(element_bytes);
    NDT_COLUMN(peer);
    NDT_COLUMN(algorithm);
    NDT_COLUMN(protocol);
    NDT_COLUMN(thread);
    NDT_DELTA_COLUMN(correlation);
    NDT_DELTA_COLUMN(plan);
    NDT_DELTA_COLUMN(group);
    NDT_COLUMN(graph_place);
  }
};

struct PlanLaunch {
  int64_t time_ns = 0;
  uint32_t communicator = 0;
  uint32_t group = 0;
  uint32_t correlation = 0;

  using Self = PlanLaunch;
  using Columns = pb::PlanLaunches;
  static void Visit(auto& columns, auto visit) {
    NDT_DELTA_COLUMN(time_ns);
    NDT_COLUMN(communicator);
    NDT_DELTA_COLUMN(group);
    NDT_DELTA_COLUMN(correlation);
  }
};

struct GraphNode {
  int64_t time_ns = 0;
  uint64_t node = 0;
  uint32_t correlation = 0;
  uint64_t original = 0;

  using Self = GraphNode;
  using Columns = pb::GraphNodes;
  static void Visit(auto& columns, auto visit) {
    NDT_DELTA_COLUMN(time_ns);
    NDT_DELTA_COLUMN(node);
    NDT_DELTA_COLUMN(correlation);
    NDT_DELTA_COLUMN(original);
  }
};

struct CallSite {
  int64_t time_ns = 0;
  uint32_t group = 0;
  bool barrier = false;

  using Self = CallSite;
  using Columns = pb::CallSites;
  static void Visit(auto& columns, auto visit) {
    NDT_DELTA_COLUMN(time_ns);
    NDT_DELTA_COLUMN(group);
    NDT_COLUMN(barrier);
  }
};

struct RangeEvent {
  int64_t time_ns = 0;
  uint32_t thread = 0;
  uint32_t name = 0;
  uint64_t key = 0;
  bool stacked = false;

  using Self = RangeEvent;
  using Columns = pb::RangeEvents;
  static void Visit(auto& columns, auto visit) {
    NDT_DELTA_COLUMN(time_ns);
    NDT_COLUMN(thread);
    NDT_COLUMN(name);
    NDT_COLUMN(key);
    NDT_COLUMN(stacked);
  }
};

struct StackSample {
  int64_t time_ns = 0;
  int64_t duration_ns = 0;
  uint32_t thread = 0;
  uint32_t stack = 0;
  uint8_t kind = 0;
  uint32_t key = 0;
  int64_t gpu_waited_ns = 0;

  bool is_call_site() const { return kind == pb::STACK_OPERATION || kind == pb::STACK_LAUNCH; }

  using Self = StackSample;
  using Columns = pb::StackSamples;
  static void Visit(auto& columns, auto visit) {
    NDT_DELTA_COLUMN(time_ns);
    NDT_COLUMN(duration_ns);
    NDT_COLUMN(thread);
    NDT_COLUMN(stack);
    NDT_COLUMN(kind);
    NDT_DELTA_COLUMN(key);
    NDT_COLUMN(gpu_waited_ns);
  }
};

// As NCCL spells them. Entries are only ever added at the end; 0 is "not stated".
inline constexpr std::array<std::string_view, 9> kFunctions = {
    "", "AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce", "Send", "Recv", "AlltoAll"};
inline constexpr std::array<std::string_view, 8> kAlgorithms = {
    "", "RING", "TREE", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"};
inline constexpr std::array<std::string_view, 4> kProtocols = {"", "LL", "LL128", "SIMPLE"};

template <size_t N>
constexpr std::string_view NameAt(const std::array<std::string_view, N>& names, size_t index) {
  return index < N ? names[index] : "";
}

// From what ncclGetVersion gives, to "2.28.9".
std::string FormatNcclVersion(int version);

constexpr bool IsPointToPoint(int function) { return function == pb::FUNCTION_SEND || function == pb::FUNCTION_RECV; }

// No rank can finish such an operation before every rank has started it.
constexpr bool NeedsEveryRank(int function) {
  return function == pb::FUNCTION_ALL_REDUCE || function == pb::FUNCTION_ALL_GATHER ||
         function == pb::FUNCTION_REDUCE_SCATTER;
}

constexpr bool IsAutogradThread(std::string_view name) { return name.starts_with("pt_autograd"); }

// Negative or larger times and durations are refused, so that sums of them cannot overflow. As Unix time, it is 2079.
inline constexpr int64_t kMaxTime = int64_t{3} << 60;
inline constexpr int64_t kMaxDuration = int64_t{1} << 50;

struct TimeRange {
  int64_t earliest = std::numeric_limits<int64_t>::max();
  int64_t latest = std::numeric_limits<int64_t>::min();

  bool empty() const { return latest < earliest; }
  void Add(int64_t time) {
    earliest = std::min(earliest, time);
    latest = std::max(latest, time);
  }
};

using RecordCounts = std::array<uint64_t, pb::RecordKind_ARRAYSIZE>;

// How many records a message holds, and when they start.
struct Extent {
  RecordCounts counts{};
  TimeRange starts;
};

// Each fails if the columns disagree or a time is out of range.
absl::StatusOr<Extent> Measure(const pb::Ledger& ledger);
absl::StatusOr<Extent> Measure(const pb::Launches& launches);
absl::StatusOr<Extent> Measure(const pb::DeviceRecords& device);

// Counts without checking.
RecordCounts CountRecords(const pb::Records& records);

}  // namespace ndtrace
