// The daemon's side towards agents, from a batch's bytes to the report on what was stored. An input is a script of
// batches on several streams, and of what happens between them.

#include <array>

#include "daemon/node/monitor/metrics.h"
#include "daemon/node/node.h"
#include "daemon/node/recording/fetch.h"
#include "daemon/output/hang_render.h"
#include "tests/fuzz/captures.h"

namespace ndtrace::fuzz {
namespace {

// Numbers 1 to kStreams are batches on that stream. The last stream is another user's.
constexpr uint32_t kStreams = 4;
enum IngestField : uint32_t { kCloseStream = kStreams + 1, kPassMs, kRestart, kStart, kStop, kFetch };

constexpr Caller kOwner{1000};
constexpr uint64_t kFirstRecording = 2;

class Session {
 public:
  Session(Depth depth, const fs::path& folder)
      : depth_(depth),
        options_{.name = "node", .clock_id = "boot", .time_namespace_offset_ns = 0, .state_dir = folder} {
    options_.max_processes = options_.max_jobs = 3;
    options_.write_threads = 0;
    options_.is_suspended = [](pid_t /*pid*/) { return false; };
    options_.now = [this] { return now_; };
    options_.start_ticks = [](pid_t /*pid*/) { return 0; };
    options_.write_digests = WriteDigests;
    Restart();
  }

  void Take(const Field& field) {
    if (field.number <= kStreams) Receive(field.number - 1, field.bytes);
    if (field.number == kCloseStream) Close(field.value % kStreams);
    if (field.number == kPassMs) Pass(field.value % 1'000'000 * kMillisecond);
    if (depth_ == kDecode) return;
    if (field.number == kRestart) Restart();
    if (field.number == kStop) NoteOutcome(node_->recordings.Stop(kOwner, {}, now_).status());
    if (field.number == kFetch && depth_ == kReport) Fetch();
    if (pb::StartRequest request; field.number == kStart && request.ParseFromString(field.bytes)) {
      NoteOutcome(node_->recordings.Start(kOwner, request, {next_recording_++, now_}).status());
    }
  }

 private:
  void Restart() {
    streams_ = {};
    node_.emplace(options_);
    if (depth_ != kDecode) node_->Restore();
    node_->jobs.BeginShutdown();  // Start and Stop then do their part, and wait for no answer.
  }

  void Receive(size_t index, const std::string& bytes) {
    AgentStream& stream = streams_[index];
    stream.uid = kOwner.uid + (index == kStreams - 1);
    pb::Batch batch;
    const bool parsed = batch.ParseFromString(bytes);
    if (depth_ == kDecode) {
      // No recording is opened, so this stands in for the spool's checks.
      batch.clear_recording();
      batch.mutable_status()->clear_recording();
      NoteOutcome(Measure(batch.records().ledger()).status());
      NoteOutcome(Measure(batch.records().launches()).status());
      NoteOutcome(Measure(batch.records().device()).status());
    }
    const absl::Status status =
        parsed ? node_->ingest.Receive(stream, batch).status() : absl::InvalidArgumentError("no batch");
    NoteOutcome(status);
    if (!status.ok()) Close(index);
  }

  void Close(size_t index) {
    node_->ingest.Close(streams_[index]);
    streams_[index] = {};
  }

  void Pass(int64_t duration_ns) {
    now_ = now_ + duration_ns;
    node_->Tick();
    if (depth_ != kDecode) node_->SaveManifests(), node_->disk.Sweep();
    node_->captures.FindSlowedJobs();
    const pb::HostJobs jobs = ListJobs(node_->jobs, kOwner);
    for (const pb::JobSummary& job : jobs.jobs()) Require(job.uid() == kOwner.uid, "another user's job shows");
    NoteOutcome(FindOnHost(node_->jobs, kOwner, {}).status());
    if (const absl::StatusOr<pb::JobSnapshot> snapshot = node_->stalls.Snapshot(kOwner, {}); snapshot.ok()) {
      const absl::StatusOr<Hang> hang = AnalyseHang(*snapshot);
      RequireOk(hang.status());
      NoteOutcome(RenderText(*hang));
    }
    if (depth_ == kReport) RenderMetrics(CollectMetrics(node_->jobs, node_->captures), options_.state_dir);
  }

  // Whatever the daemon has chosen to store, it must be able to read.
  void Fetch() {
    const absl::StatusOr<PartFiles> part = PrepareFetch(node_->jobs, kOwner, {});
    NoteOutcome(part.status());
    if (!part.ok() || part->files.empty()) return;
    Require(part->head.digest_problem().empty(), part->head.digest_problem());
    const fs::path folder = part->files[0].path.parent_path();
    RequireOk(ReadManifest(folder).status());
    const absl::StatusOr<Timeline> timeline = Timeline::Open(folder, {});
    RequireOk(timeline.status());
    CheckOutputs(*timeline, Extra::kNothing, folder);
  }

  const Depth depth_;
  HostTime now_{1000 * kSecond};
  uint64_t next_recording_ = kFirstRecording;
  NodeOptions options_;
  std::optional<Node> node_;
  std::array<AgentStream, kStreams> streams_;
};

// One stream's hello and one more of its batches, or now and then the whole script.
void KeepOneBatch(std::string& input, Random& random) {
  Fields fields = ParseFields(input).value_or(Fields());
  if (fields.size() <= 2 || random() % 8 == 0) return;
  std::erase_if(fields, [](const Field& field) { return field.number > kStreams; });
  if (fields.empty()) return;
  const Field& batch = fields[random() % fields.size()];
  input = JoinFields({*std::ranges::find(fields, batch.number, &Field::number), batch});
}

void RunIngest(std::string_view input, Depth depth, const fs::path& folder) {
  if (depth != kDecode) fs::create_directory(folder);
  Session session(depth, folder);
  for (const Field& field : ParseFields(input).value_or(Fields())) session.Take(field);
}

// What the simulator leaves out: CUPTI's own clock, losses, graphs and API calls.
void AddRareRecords(int64_t time_ns, pb::Records& records) {
  for (const int64_t at_ns : {time_ns, time_ns + kSecond, time_ns + 2 * kSecond}) {
    pb::ClockSample& sample = *records.mutable_meta()->add_clock();
    sample.set_cupti(at_ns);
    sample.set_monotonic_ns(at_ns);
    sample.set_uncertainty_ns(100);
  }
  (*records.mutable_meta()->add_tallies()->mutable_lost())["no_buffer"] = 2;
  pb::Ledger& ledger = *records.mutable_ledger();
  EncodeRows(std::vector<PlanLaunch>{{time_ns, 1, 1, 900}}, *ledger.mutable_plan_launches());
  EncodeRows(std::vector<GraphNode>{{time_ns, 5, 0, 6}, {time_ns, 6, 900}}, *ledger.mutable_graph_nodes());
  EncodeRows(std::vector<ApiCall>{{time_ns, 10, 1, 1, 1}}, *records.mutable_device()->mutable_api_calls());
}

// The batches that would have given this segment. The first only says hello.
std::vector<pb::Batch> BatchesOf(const fs::path& segment, uint64_t recording) {
  std::vector<pb::Batch> batches(1);
  for (Field block : BlocksOf(segment)) {
    block.number += pb::Records::kMetaFieldNumber - static_cast<int>(pb::BLOCK_META);
    pb::Batch& batch = batches.emplace_back();
    Require(batch.mutable_records()->ParseFromString(JoinFields({block})), "a block holds no records");
    batch.set_recording(recording);
    batch.mutable_status()->set_state(pb::AGENT_RECORDING);
    batch.mutable_status()->set_recording(recording);
  }
  *batches[0].mutable_records()->mutable_meta()->mutable_process() = batches[1].records().meta().process();
  int64_t end_ns = 0;
  uint64_t sequence = 0;
  for (pb::Batch& batch : batches) {
    batch.set_sequence(++sequence);
    if (batch.records().meta().end_ns() == 0) continue;
    end_ns = batch.records().meta().end_ns();
    batch.mutable_records()->mutable_meta()->clear_end_ns();
  }
  batches.push_back(batches[1]);
  batches.back().set_sequence(batches.size());
  batches.back().clear_records();
  batches.back().mutable_records()->mutable_meta()->set_end_ns(end_ns);
  AddRareRecords(end_ns, *batches.back().mutable_records());
  return batches;
}

std::vector<std::string> IngestSeeds(const fs::path& folder) {
  std::vector<std::string> seeds;
  for (const fs::path& path : SimulateCaptures(folder)) {
    const Capture capture = OpenCapture(path).value();
    const bool asked = seeds.size() % 2 == 0;
    Fields hellos, records;
    for (const ProcessFiles& files : capture.parts[0].processes) {
      const uint32_t stream = hellos.size() + 1;
      for (const pb::Batch& batch : BatchesOf(files.segments[0], asked ? kFirstRecording : kSelfStarted)) {
        (batch.sequence() == 1 ? hellos : records).push_back(Field::Bytes(stream, batch.SerializeAsString()));
      }
      records.push_back(Field::Number(kPassMs, 100));
    }
    pb::StartRequest request;
    if (seeds.size() == 2) request.set_keep_ns(kSecond);
    if (seeds.size() == 4) request.set_steps(2);
    Fields script = hellos;
    if (asked) script.push_back(Field::Bytes(kStart, request.SerializeAsString()));
    if (seeds.size() == 2) {
      script.push_back(Field::Number(kRestart, 0));
      std::ranges::copy(hellos, std::back_inserter(script));
    }
    std::ranges::move(records, std::back_inserter(script));
    for (const uint32_t step : {kStop, kCloseStream, kPassMs, kFetch}) script.push_back(Field::Number(step, 20'000));
    seeds.push_back(JoinFields(script));
  }
  return seeds;
}

}  // namespace

const Target kIngestTarget = {"ingest", RunIngest, IngestSeeds, MutateMessage, KeepOneBatch};

}  // namespace ndtrace::fuzz
