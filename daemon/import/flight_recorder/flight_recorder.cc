// Reads one rank's dump of PyTorch's Flight Recorder, in its format 2, as a pickle or as JSON.
//
// `pg_config` lists the rank's process groups, and `entries` its latest operations, oldest first. Collectives are
// numbered alike on all ranks of a group. A send is named "nccl:send 1->0" and a receive "nccl:recv 0<-1", in ranks of
// the group. The calls of a batch have no state of their own, and an entry "nccl:coalesced" follows them with that of
// all.

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/status.h"
#include "daemon/import/flight_recorder/plain_data.h"
#include "daemon/import/importer.h"
#include "daemon/import/torch_names.h"
#include "proto/stack_table.h"

namespace ndtrace {
namespace {

using DumpValue = PlainData::Value;
using Dumped = pb::DumpedOperation;

constexpr size_t kMaxDumpBytes = size_t{64} << 20;
// Unfinished operations are kept, up to the second number, and this many before them.
constexpr size_t kFinishedKept = 64, kUnfinishedKept = 1024;
constexpr size_t kMaxDumpMembers = size_t{1} << 21;
constexpr size_t kMostTensors = 256, kMostDimensions = 16, kMostDumpFrames = 256, kLongestDumpName = 200;

bool HoldsText(std::string_view head, std::string_view text) { return head.find(text) != std::string_view::npos; }

bool IsFlightRecorderDump(const std::filesystem::path& /*path*/, std::string_view head) {
  if (head.starts_with('\x80')) return HoldsText(head, "pg_config") || HoldsText(head, "profiling_name");
  return !HoldsText(head, "\"traceEvents\"") && !HoldsText(head, "\"distributedInfo\"") &&
         (HoldsText(head, "\"collective_seq_id\"") ||
          (HoldsText(head, "\"pg_config\"") && (HoldsText(head, "\"desc\"") || HoldsText(head, "\"pg_status\""))));
}

// Nothing if a type is unknown.
std::optional<uint64_t> TensorBytes(const DumpValue& shapes, const DumpValue& types) {
  if (shapes.List().size() != types.List().size() || shapes.List().size() > kMostTensors) return std::nullopt;
  uint64_t total = 0;
  for (size_t i = 0; i < shapes.List().size(); ++i) {
    uint64_t bytes = ElementBytes(types.List()[i]->text.substr(0, kLongestDumpName));
    if (bytes == 0 || shapes.List()[i]->List().size() > kMostDimensions) return std::nullopt;
    for (const DumpValue* extent : shapes.List()[i]->List()) bytes *= extent->integer;
    total += bytes;
  }
  return total;
}

class DumpReader {
 public:
  absl::StatusOr<RankDump> Read(const DumpValue& root) {
    if (!root["version"].text.starts_with("2.") || root["pg_config"].kind != DumpValue::kDictionary) {
      return absl::InvalidArgumentError("is no Flight Recorder dump of format 2, which PyTorch writes from 2.4 on");
    }
    // JSON leaves out an empty list.
    if (root["entries"].kind != DumpValue::kList && !root["pg_status"].items.empty())
      return absl::InvalidArgumentError(
          "is a Flight Recorder dump without its entries (dump it with includeCollectives)");
    NDT_RETURN_IF_ERROR(ReadGroups(root));
    for (const DumpValue* entry : root["entries"].List()) AddEntry(*entry);
    KeepLatest();
    return std::move(dump_);
  }

 private:
  struct Entry {
    Dumped::State state;
    bool batched = false;
    const DumpValue* source;
  };

  absl::Status ReadGroups(const DumpValue& root) {
    const DumpValue& config = root["pg_config"];
    RankCalls groups;
    size_t members_in_all = 0;
    for (size_t i = 0; i + 1 < config.items.size(); i += 2) {
      const DumpValue& group = *config.items[i + 1];
      const std::vector<int64_t> listed = JsonText{group["ranks"].text}.Integers().value_or(std::vector<int64_t>());
      members_in_all += group["ranks"].text.size() / 8 + 1;
      if (members_in_all > kMaxDumpMembers || groups.communicators.size() == kMaxCommunicators)
        return absl::ResourceExhaustedError("has too many process groups");
      std::vector<GlobalRank> members;
      for (const int64_t member : listed) {
        NDT_RETURN_IF_ERROR(CheckRank(member));
        members.push_back(static_cast<GlobalRank>(member));
        dump_.process.set_world_size(std::max<int64_t>(dump_.process.world_size(), member + 1));
      }
      if (members.empty()) continue;
      const std::string_view name = config.items[i]->text.substr(0, kLongestDumpName);
      ids_[name] = AddCommunicator(groups, name, group["desc"].text, members);
      std::vector<int> sorted(members.begin(), members.end());
      std::ranges::sort(sorted);
      if (groups.communicators.size() == 1) dump_.possible_ranks = sorted;
      std::erase_if(dump_.possible_ranks, [&](int rank) { return !std::ranges::binary_search(sorted, rank); });
    }
    if (groups.communicators.empty()) {
      AddUnlistedGroups(root["entries"], groups);
    } else if (dump_.possible_ranks.empty()) {
      return absl::DataLossError("has no rank that is in all its process groups");
    }
    dump_.process.mutable_communicators()->Assign(groups.communicators.begin(), groups.communicators.end());
    return absl::OkStatus();
  }

  // Gloo lists no group, and NCCL none before its first operation.
  void AddUnlistedGroups(const DumpValue& entries, RankCalls& groups) {
    for (const DumpValue* entry : entries.List()) {
      const std::span<const DumpValue* const> names = (*entry)["process_group"].List();
      if (names.size() < 2 || groups.communicators.size() == kMaxCommunicators) continue;
      const std::string_view name = names[0]->text.substr(0, kLongestDumpName);
      if (!ids_.contains(name)) ids_[name] = AddCommunicator(groups, name, names[1]->text, {});
    }
  }

  // Null if the dump does not list it.
  const pb::Communicator* GroupOf(const DumpValue& entry) const {
    const std::span<const DumpValue* const> names = entry["process_group"].List();
    const auto found = names.empty() ? ids_.end() : ids_.find(names[0]->text.substr(0, kLongestDumpName));
    return found != ids_.end() ? &dump_.process.communicators(found->second - 1) : nullptr;
  }

  // "all_reduce" of "nccl:all_reduce".
  static std::string_view NameOf(const DumpValue& entry) {
    const std::string_view name = entry["profiling_name"].text.substr(0, kLongestDumpName);
    return name.substr(name.find(':') + 1);
  }

  // The global ranks on both sides of the arrow in a send's or receive's name: its own, and its peer.
  static std::optional<std::pair<int, int>> EndsOf(std::string_view name, const pb::Communicator& group) {
    const size_t space = name.find(' '), arrow = name.find_first_of("-<", space);
    if (arrow == name.npos || arrow + 2 > name.size()) return std::nullopt;
    const uint64_t own = JsonText{name.substr(space + 1, arrow - space - 1)}.Integer().value_or(-1);
    const uint64_t peer = JsonText{name.substr(arrow + 2)}.Integer().value_or(-1);
    if (std::max(own, peer) >= group.members_size()) return std::nullopt;
    return std::pair(group.members(own), group.members(peer));
  }

  void AddEntry(const DumpValue& entry) {
    dump_.latest_ns = std::clamp(entry["time_created_ns"].integer, dump_.latest_ns, kMaxTime);
    const pb::Communicator* group = GroupOf(entry);
    if (group == nullptr) return;
    const std::string_view state = entry["state"].text, name = NameOf(entry);
    // Gloo's operations have no events, and are only ever retired.
    const bool retired = entry["retired"].integer != 0 && entry["profiling_name"].text.starts_with("gloo");
    const Dumped::State known = state == "completed" || retired ? Dumped::COMPLETED
                                : state == "started"            ? Dumped::STARTED
                                                                : Dumped::SCHEDULED;
    if (name == "coalesced") return CloseBatch(known, *group);
    entries_.push_back({known, false, &entry});
    if (!IsPointToPoint(FunctionNamed(name))) {
      uint64_t& last = (*dump_.process.mutable_dump()->mutable_last_sequences())[group->id()];
      last = std::max<uint64_t>(last, entry["collective_seq_id"].integer);
    } else if (const auto ends = EndsOf(name, *group);
               ends && std::ranges::binary_search(dump_.possible_ranks, ends->first)) {
      dump_.possible_ranks = {ends->first};
    }
  }

  // Entries of other kinds belong to a batch only if they share its number. A call that had its own state and has not
  // ended may be taken in too; it then comes before the batch on the same stream.
  void CloseBatch(Dumped::State state, const pb::Communicator& group) {
    size_t first = entries_.size();
    for (; first > batched_until_; --first) {
      const DumpValue &earlier = *entries_[first - 1].source, &last = *entries_.back().source;
      const auto same = [&](std::string_view key) { return earlier[key].integer == last[key].integer; };
      const bool sends = IsPointToPoint(FunctionNamed(NameOf(earlier)));
      if (GroupOf(earlier) != &group || entries_[first - 1].state != Dumped::SCHEDULED ||
          !(same("collective_seq_id") && same("is_p2p") && (sends || same("p2p_seq_id")))) {
        break;
      }
    }
    for (size_t i = first; i < entries_.size(); ++i) entries_[i] = {state, i > first, entries_[i].source};
    batched_until_ = entries_.size();
  }

  // A stream runs its operations in order, so collectives before a completed one have ended too. That covers batches
  // whose own entry the ring has lost or was never written.
  void CompleteOvertaken() {
    std::map<const pb::Communicator*, bool> has_later;
    for (size_t i = entries_.size(); i-- > 0;) {
      if (IsPointToPoint(FunctionNamed(NameOf(*entries_[i].source)))) continue;
      bool& completed = has_later[GroupOf(*entries_[i].source)];
      completed |= entries_[i].state == Dumped::COMPLETED;
      if (completed) entries_[i].state = Dumped::COMPLETED;
    }
  }

  void KeepLatest() {
    CompleteOvertaken();
    const size_t open =
        std::ranges::find_if(entries_, [](const Entry& each) { return each.state != Dumped::COMPLETED; }) -
        entries_.begin();
    pb::Dump& dump = *dump_.process.mutable_dump();
    for (size_t i = open - std::min(open, kFinishedKept); i < std::min(entries_.size(), open + kUnfinishedKept); ++i)
      Describe(entries_[i], *dump.add_operations());
    if (entries_.empty()) return;
    StackTable table;
    pb::ThreadStack& thread = *dump_.process.mutable_stacks()->add_threads();
    thread.set_main(true);
    thread.set_state(open < entries_.size() ? "its first unfinished operation was called from"
                                            : "its last operation was called from");
    thread.set_stack(table.Add(FramesOf(*entries_[std::min(open, entries_.size() - 1)].source)));
    *dump_.process.mutable_stacks()->mutable_table() = table.message();
    if (thread.stack() != 0) return;
    dump_.process.mutable_stacks()->Clear();
    dump_.process.mutable_stacks()->set_problem("its dump has no stacks, as one in JSON never does");
  }

  void Describe(const Entry& entry, Dumped& operation) const {
    const DumpValue& source = *entry.source;
    const std::string_view name = NameOf(source);
    const pb::Function function = FunctionNamed(name);
    const pb::Communicator& group = *GroupOf(source);
    operation.set_communicator(group.id());
    operation.set_function(function);
    operation.set_name(std::string(name.substr(0, name.find(' '))));
    operation.set_sequence(source[IsPointToPoint(function) ? "p2p_seq_id" : "collective_seq_id"].integer);
    operation.set_state(entry.state);
    operation.set_batched_with_previous(entry.batched);
    if (const auto ends = IsPointToPoint(function) ? EndsOf(name, group) : std::nullopt)
      operation.set_peer(ends->second);
    // The side that is as large on every rank. The other functions have none.
    const bool gathers = function == pb::FUNCTION_ALL_GATHER;
    const std::optional<uint64_t> bytes = TensorBytes(source[gathers ? "output_sizes" : "input_sizes"],
                                                      source[gathers ? "output_dtypes" : "input_dtypes"]);
    if (bytes && function != pb::FUNCTION_UNKNOWN && function != pb::FUNCTION_ALL_TO_ALL) operation.set_bytes(*bytes);
  }

  // They are innermost first.
  static std::vector<StackFrame> FramesOf(const DumpValue& entry) {
    std::vector<StackFrame> frames;
    for (const DumpValue* each : entry["frames"].List()) {
      const DumpValue& frame = *each;
      if (frames.size() == kMostDumpFrames) break;
      frames.push_back({std::string(frame["name"].text.substr(0, kMaxNameBytes)),
                        std::string(frame["filename"].text.substr(0, kMaxNameBytes)),
                        static_cast<uint32_t>(frame["line"].integer)});
    }
    return frames;
  }

  RankDump dump_;
  std::map<std::string_view, uint32_t> ids_;
  std::vector<Entry> entries_;
  size_t batched_until_ = 0;
};

absl::StatusOr<Trace> ReadFlightRecorderDump(const TraceInput& input) {
  constexpr size_t kDumpReadBytes = size_t{256} << 10;
  std::string bytes;
  for (size_t count = 1; count > 0;) {
    const size_t size = bytes.size();
    if (size > kMaxDumpBytes) return absl::ResourceExhaustedError("is a Flight Recorder dump of more than 64 MiB");
    bytes.resize(size + kDumpReadBytes);
    NDT_ASSIGN_OR_RETURN(count, input.read(bytes.data() + size, kDumpReadBytes));
    bytes.resize(size + count);
  }
  PlainData data;
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  const absl::Status parsed = bytes.starts_with('\x80') ? data.ParsePickle(std::move(bytes)) : data.ParseJson(bytes);
  // A rank that is killed while it writes leaves part of a dump. That must not be passed over like a stranger's file.
  if (absl::IsOutOfRange(parsed))
    return absl::DataLossError(absl::StrCat(parsed.message(), "; import the other dumps without it"));
  NDT_RETURN_IF_ERROR(parsed);
  Trace trace;
  NDT_ASSIGN_OR_RETURN(trace.dump, DumpReader().Read(data.root()));
  return trace;
}

}  // namespace

Importer FlightRecorderImporter() {
  return {.source = "flight-recorder",
          .tool = "PyTorch's Flight Recorder",
          .a_file = "a Flight Recorder dump",
          .capabilities = {.every_kernel = false,
                           .launches = false,
                           .waits = false,
                           .continuous_time = false,
                           .counts_losses = false},
          .recognises = IsFlightRecorderDump,
          .read = ReadFlightRecorderDump};
}

}  // namespace ndtrace
