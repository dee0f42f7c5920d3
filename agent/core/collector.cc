#include "agent/core/collector.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace ndtrace {
namespace {

// Both keep a batch far below the daemon's limit on a message.
constexpr size_t kRowsPerBatch = 16'384;
constexpr size_t kRangeNameBytesPerBatch = size_t{1} << 20;

// Sends the rows of `ring` in the columns that `select` picks.
template <typename Row, size_t kCapacity>
void CollectRows(Ring<Row, kCapacity>& ring, pb::RecordKind kind, const char* loss, Outbox& outbox,
                 pb::Records& records, auto select) {
  outbox.CountLost(kind, loss, ring.TakeDropped());
  std::vector<Row> rows;
  ring.Drain([&](const Row& row) {
    rows.push_back(row);
    if (rows.size() < kRowsPerBatch) return;
    EncodeRows(rows, *select(records));
    outbox.Push(std::exchange(records, {}));
    rows.clear();
  });
  if (!rows.empty()) EncodeRows(rows, *select(records));
}

pb::NcclSource SourceOfOperations(const NcclFacts& nccl) {
  if (nccl.has_plugin_communicator) return pb::NCCL_SOURCE_PLUGIN;
  return nccl.calls_are_wrapped ? pb::NCCL_SOURCE_CALLS : pb::NCCL_SOURCE_NONE;
}

std::string_view ProblemOfSource(const NcclFacts& nccl) {
  if (const char* problem = nccl.problem) return problem;
  if (nccl.version == 0 && (nccl.in_use || nccl.interface != 0))
    return "NCCL is linked statically, so its calls cannot be wrapped";
  if (nccl.has_unknown_communicator && !nccl.has_plugin_communicator)
    return "a communicator was made where the agent could not see it, so its operations are unknown";
  return "";
}

}  // namespace

void Collector::CollectIfUrgent() {
  std::unique_lock lock(mutex_);
  const bool urgent = journal.operations.filling_up() || journal.launches.filling_up() ||
                      journal.plan_launches.filling_up() || journal.graph_nodes.filling_up() ||
                      journal.ranges.filling_up() || journal.threads.filling_up();
  lock.unlock();
  if (urgent) Collect();
}

void Collector::Collect() {
  const std::lock_guard lock(mutex_);
  CollectDefinitions();
  pb::Records records;
  journal.threads.Drain([&](const ThreadName& note) {
    pb::Thread& thread = *records.mutable_meta()->add_threads();
    thread.set_id(note.id);
    thread.set_name(note.name, strnlen(note.name, sizeof note.name));
  });
  if (journal.threads.TakeDropped() > 0) {
    records.mutable_meta()->add_notes(
        "threads were made faster than the agent could name them, so some backward kernels count as forward ones");
  }
  CollectRows(journal.operations, pb::RECORD_OPERATION, "ledger_ring_full", outbox_, records,
              [](pb::Records& r) { return r.mutable_ledger()->mutable_operations(); });
  CollectRows(journal.plan_launches, pb::RECORD_OPERATION, "ledger_ring_full", outbox_, records,
              [](pb::Records& r) { return r.mutable_ledger()->mutable_plan_launches(); });
  CollectRows(journal.graph_nodes, pb::RECORD_OPERATION, "graph_ring_full", outbox_, records,
              [](pb::Records& r) { return r.mutable_ledger()->mutable_graph_nodes(); });
  CollectRows(journal.launches, pb::RECORD_LAUNCH, "launch_ring_full", outbox_, records,
              [](pb::Records& r) { return r.mutable_launches(); });
  CollectDefinitions();  // Again, for a communicator that was made and used since.
  if (records.ByteSizeLong() > 0) outbox_.Push(std::move(records));
  CollectRanges();
}

void Collector::CollectDefinitions() {
  const NcclFacts& nccl = journal.nccl;
  const decltype(nccl_) stated{nccl.interface, nccl.version, SourceOfOperations(nccl), ProblemOfSource(nccl)};
  if (stated != std::exchange(nccl_, stated)) {
    outbox_.EditProcess([&](pb::Process& process) {
      process.set_nccl_interface(std::get<0>(stated));
      process.mutable_nccl()->set_version(std::get<1>(stated));
      process.mutable_nccl()->set_source(std::get<2>(stated));
      process.mutable_nccl()->set_problem(std::string(std::get<3>(stated)));
    });
  }
  journal.communicators.Drain([&](const CommunicatorInfo& note) {
    pb::Communicator communicator;
    communicator.set_id(note.id);
    communicator.set_hash(note.hash);
    communicator.set_rank(note.rank);
    communicator.set_size(note.size);
    communicator.set_name(note.name, strnlen(note.name, sizeof note.name));
    if (note.device >= 0) communicator.set_device(note.device);
    outbox_.Define(std::move(communicator));
    if (note.id != 1 || note.global_rank < 0) return;
    outbox_.EditProcess([&](pb::Process& process) {
      process.set_rank(note.global_rank);
      process.clear_world_size();
      if (note.world_size > 0) process.set_world_size(note.world_size);
    });
  });
}

void Collector::CollectRanges() {
  outbox_.CountLost(pb::RECORD_RANGE, "range_ring_full", journal.ranges.TakeDropped());
  pb::Records records;
  std::vector<RangeEvent> events;
  absl::flat_hash_map<std::string, uint32_t> ids;
  size_t name_bytes = 0;
  const auto send = [&] {
    EncodeRows(events, *records.mutable_ledger()->mutable_ranges());
    outbox_.Push(std::exchange(records, {}));
    events.clear();
    ids.clear();
    name_bytes = 0;
  };
  journal.ranges.Drain([&](const RangePiece& piece) {
    RangeEvent event{.time_ns = piece.time_ns, .thread = piece.thread, .key = piece.key, .stacked = piece.stacked};
    if (piece.begins) {
      // A name whose last piece did not fit was counted by its thread, and the next name overwrites it.
      std::string& name = partial_names_[piece.thread];
      name.resize(piece.offset);
      name.append(piece.text, std::min<size_t>(sizeof piece.text, piece.length - piece.offset));
      if (name.size() < piece.length) return;
      const auto [id, is_new] = ids.try_emplace(name, ids.size() + 1);
      if (is_new) {
        records.mutable_ledger()->mutable_ranges()->add_names(name);
        name_bytes += name.size();
      }
      event.name = id->second;
      partial_names_.erase(piece.thread);
    }
    events.push_back(event);
    if (events.size() == kRowsPerBatch || name_bytes > kRangeNameBytesPerBatch) send();
  });
  if (!events.empty()) send();
}

}  // namespace ndtrace
