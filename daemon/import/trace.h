#pragma once

// One trace file, reduced to the records of a capture. Times are Unix time if the trace says so.

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "base/ranks.h"
#include "daemon/store/process_reader.h"
#include "proto/records.h"
#include "proto/snapshot.pb.h"

namespace ndtrace {

// What was left out, altered or assumed. Each text follows its count, as in "3 ranges have ...".
using CountedNotes = std::map<std::string, uint64_t>;

// Ids for names, within the bounds of base/limits.h. Id 0 is the empty name, which also stands for those past a bound.
class NameTable {
 public:
  uint32_t Id(std::string_view name, CountedNotes& notes);
  const std::vector<std::string>& names() const { return names_; }

 private:
  std::vector<std::string> names_ = {""};
  absl::flat_hash_map<std::string, uint32_t> ids_ = {{"", 0}};
  size_t bytes_ = 0;
};

// A call of a communication function. Those whose kernel is not in the trace only count in the numbering.
struct CommunicationCall {
  enum Barrier : uint8_t { kUndecided, kYes, kNo };

  Operation operation;   // Its correlation is 0 without a kernel, and its communicator 0 if the trace names none.
  int64_t start_ns = 0;  // Of its kernel.
  int64_t end_ns = 0;
  std::optional<int64_t> stated_sequence;  // Equal on all ranks of one operation, like PyTorch's Seq.
  std::optional<int64_t> stated_peer;      // A global rank or one within the group; see ResolvePeers.
  int group_size = 0;                      // For a trace that gives the communicator's size alone.
  bool whole_buffer = false;               // `bytes` is yet to be divided among the ranks.
  Barrier barrier = kUndecided;

  bool has_kernel() const { return operation.correlation != 0; }
};

// The part of a rank that stays in memory until all files are read, since calls are numbered across ranks.
struct RankCalls {
  pb::Process process;
  std::vector<pb::Communicator> communicators;  // Ids count from 1.
  std::vector<CommunicationCall> calls;         // In the order of the calls.
  // Set where the calls depend on the rank's number. CompleteCommunicators runs it, with the number of ranks imported.
  std::function<void(RankCalls& rank, size_t ranks, CountedNotes& notes)> add_calls;
};

// Gives rows in order of time, a block at a time. See SortedRows.
template <typename Row>
using RowStream = std::function<absl::Status(const std::function<absl::Status(std::span<const Row>)>& consume)>;

struct RankTrace : RankCalls {
  std::string host;  // Empty if unknown.
  std::vector<pb::Thread> threads;
  std::vector<pb::Device> devices;
  NameTable names;
  std::vector<Activity> activities;
  std::vector<Launch> launches;
  NameTable range_names;
  std::vector<Range> ranges;
  uint64_t lost_activities = 0;   // Those without a usable time.
  bool lacks_activities = false;  // The profiler left out an unknown number.
  // In place of the vectors, for a format whose rows may not fit in memory.
  RowStream<Activity> activity_stream;
  RowStream<Launch> launch_stream;
};

// A rank's unfinished operations at one moment, from a file that has no timeline.
struct RankDump {
  pb::ProcessSnapshot process;      // Without its rank.
  std::vector<int> possible_ranks;  // Ascending. Empty if it lists no members of its process groups.
  int64_t latest_ns = 0;            // When it last called an operation.
};

struct Importer;

struct Trace {
  const Importer* importer = nullptr;  // Set by ReadTrace.
  std::string mesh;                    // As for --mesh. Empty unless the file states it.
  std::vector<RankTrace> ranks;
  std::optional<RankDump> dump;  // In place of `ranks`.
  CountedNotes counted_notes;
  std::vector<std::string> notes;
};

// Adds a communicator that holds the rank, and returns its id. The hash is equal wherever `key` and `members` are.
uint32_t AddCommunicator(RankCalls& rank, std::string_view key, std::string_view name,
                         const std::vector<GlobalRank>& members);

// As in "rank3_trace.json", "trace_rank-3.json", "worker3.pt.trace.json" or "rank 3: python".
std::optional<int64_t> RankInName(std::string_view file_name);

// Fails unless `rank` is one that a job can have.
absl::Status CheckRank(int64_t rank);

}  // namespace ndtrace
