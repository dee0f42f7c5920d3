#pragma once

#include <atomic>
#include <deque>
#include <future>
#include <set>
#include <thread>

#include "daemon/node/node.h"
#include "daemon/node/recording/fetch.h"
#include "daemon/store/capture.h"
#include "tests/support/test_util.h"

namespace ndtrace {

// Keeps an agent's side of ingest.proto, and makes one launch a batch while it records.
struct ScriptedAgent {
  pb::Process process;
  AgentStream stream;
  pb::AgentStatus status;
  pb::Directive directive;
  uint64_t sequence = 0;
  uint64_t produced = 0;
  bool silent = false;
  std::string cannot_record;
  std::vector<Operation> step;  // If not empty, each batch has these in its ledger.
  uint64_t steps = 0;
  uint64_t began_after_steps = 0;

  absl::Status Send(Node& node, pb::Batch batch) {
    batch.set_sequence(++sequence);
    *batch.mutable_status() = status;
    NDT_ASSIGN_OR_RETURN(const std::optional<pb::Directive> reply, node.ingest.Receive(stream, batch));
    if (reply) directive = *reply;
    return absl::OkStatus();
  }

  absl::Status Connect(Node& node) {
    stream = {.uid = stream.uid, .pid = stream.pid};
    pb::Batch hello;
    *hello.mutable_records()->mutable_meta()->mutable_process() = process;
    return Send(node, hello);
  }

  pb::Batch NextBatch(int64_t host_ns) {
    const int64_t now = host_ns + process.time_namespace_offset_ns();
    if (status.state() != pb::AGENT_RECORDING && directive.recording() != 0 &&
        directive.recording() != status.recording()) {
      status.set_recording(directive.recording());
      status.set_state(pb::AGENT_RECORDING);
      produced = 0;
    }
    pb::Batch batch;
    if (!step.empty()) {
      for (Operation& operation : step) operation.time_ns = now;
      EncodeRows(step, *batch.mutable_records()->mutable_ledger()->mutable_operations());
      ++steps;
    }
    if (status.state() != pb::AGENT_RECORDING || now < directive.start_ns()) return batch;
    if (!cannot_record.empty()) {
      status.set_state(pb::AGENT_STOPPED);
      status.set_problem(cannot_record);
      return batch;
    }
    batch.set_recording(status.recording());
    batch.mutable_records()->mutable_launches()->add_time_ns(now);
    pb::Meta& meta = *batch.mutable_records()->mutable_meta();
    if (produced == 0) meta.set_begin_ns(now);
    if (produced == 0) began_after_steps = steps;
    meta.add_tallies()->set_kind(pb::RECORD_LAUNCH);
    meta.mutable_tallies(0)->set_produced(++produced);
    if (status.exiting() || directive.recording() != status.recording() ||
        (directive.stop_ns() != 0 && now >= directive.stop_ns())) {
      meta.set_end_ns(now);
      status.set_state(pb::AGENT_STOPPED);
    }
    return batch;
  }
};

// A real Node with a clock and a process table that the test controls.
class NodeTest : public ::testing::Test {
 protected:
  static constexpr Caller kAlice{1000};
  static constexpr Caller kBob{1001};

  void SetUp() override { Restart(); }

  // Replaces the node as a crash would: nothing is flushed.
  void Restart() {
    options_.now = [this, test_thread = std::this_thread::get_id()] {
      if (std::this_thread::get_id() != test_thread) clock_read_ = true;
      return Now();
    };
    options_.start_ticks = [this](pid_t pid) { return gone_.contains(pid) ? 0 : 5000 + pid; };
    options_.write_threads = write_threads_;
    node_.emplace(options_);
    node_->Restore();
  }

  ScriptedAgent& Prepare(const std::string& job, int rank, const Caller& owner = kAlice) {
    ScriptedAgent& agent = agents_.emplace_back();
    agent.process.set_instance(100 + agents_.size());
    agent.process.set_job(job);
    agent.process.set_rank(rank);
    agent.stream = {.uid = owner.uid, .pid = static_cast<pid_t>(agents_.size())};
    return agent;
  }

  ScriptedAgent& Join(const std::string& job, int rank, const Caller& owner = kAlice) {
    ScriptedAgent& agent = Prepare(job, rank, owner);
    EXPECT_EQ(agent.Connect(*node_), absl::OkStatus());
    return agent;
  }

  ScriptedAgent& JoinRecording(const std::string& job, int rank) {
    ScriptedAgent& agent = Prepare(job, rank);
    agent.status.set_state(pb::AGENT_RECORDING);
    agent.status.set_recording(kSelfStarted);
    EXPECT_EQ(agent.Connect(*node_), absl::OkStatus());
    return agent;
  }

  void Kill(ScriptedAgent& agent) {
    agent.silent = true;
    gone_.insert(agent.stream.pid);
    node_->ingest.Close(agent.stream);
  }

  void Exit(ScriptedAgent& agent) {
    agent.status.set_exiting(true);
    EXPECT_EQ(agent.Send(*node_, agent.NextBatch(now_)), absl::OkStatus());
    Kill(agent);
  }

  void Pass(int64_t duration_ns) {
    for (const int64_t end = now_ + duration_ns; now_ < end;) {
      now_ += 100 * kMillisecond;
      for (ScriptedAgent& agent : agents_) {
        if (agent.silent) continue;
        EXPECT_EQ(agent.Send(*node_, agent.NextBatch(now_)), absl::OkStatus());
      }
      node_->Tick();
      node_->SaveManifests();
      CountRecordedSteps(node_->jobs);
      node_->disk.Sweep();
    }
  }

  // Lets time pass until a call that waits has returned, but no faster than that call looks at the clock.
  template <typename Call>
  auto Drive(Call call) {
    auto result = std::async(std::launch::async, call);
    while (result.wait_for(std::chrono::microseconds(200)) != std::future_status::ready) {
      if (clock_read_.exchange(false)) Pass(100 * kMillisecond);
    }
    clock_read_ = false;
    return result.get();
  }

  absl::StatusOr<pb::HostStart> Start(int64_t duration_ns = 0, uint32_t skip_steps = 0, uint32_t steps = 0) {
    pb::StartRequest request;
    request.set_skip_steps(skip_steps);
    request.set_steps(steps);
    request.set_duration_ns(duration_ns);
    return Drive([&] { return node_->recordings.Start(kAlice, request, {RandomId(), Now() + kLeadNs}); });
  }

  absl::StatusOr<PartFiles> StopAndFetch() {
    NDT_RETURN_IF_ERROR(Drive([&] { return node_->recordings.Stop(kAlice, {}, Now() + kLeadNs); }).status());
    return PrepareFetch(node_->jobs, kAlice, {});
  }

  static uint64_t StoredLaunches(const PartFiles& part, const ScriptedAgent& agent) {
    uint64_t count = 0;
    for (const PartFiles::File& file : part.files) {
      if (file.head.instance() != agent.process.instance() || !file.head.has_segment()) continue;
      const BlockReader reader = BlockReader::Open(file.path).value();
      for (const Block& block : reader.blocks()) {
        pb::Launches launches;
        if (block.type == pb::BLOCK_LAUNCHES && reader.Read(block, launches).ok()) count += launches.time_ns_size();
      }
    }
    return count;
  }

  static pb::JobSelector Named(const std::string& name) {
    pb::JobSelector selector;
    selector.set_name(name);
    return selector;
  }

  HostTime Now() const { return HostTime{now_.load()}; }

  absl::StatusOr<pb::HostStatus> Status(const Caller& caller, const pb::JobSelector& job) {
    pb::PeerFind request;
    *request.mutable_job() = job;
    NDT_ASSIGN_OR_RETURN(const pb::HostFound found, FindOnHost(node_->jobs, caller, request));
    return found.status();
  }

  pb::ProcessState StateOf(int index) { return Status(kAlice, {}).value().processes(index).state(); }

  TempFolder folder_;
  std::atomic<int64_t> now_ = 1000 * kSecond;
  std::atomic<bool> clock_read_ = false;
  std::set<pid_t> gone_;
  size_t write_threads_ = 0;  // So a batch is on the disk when Send returns.
  NodeOptions options_{.name = "node", .clock_id = "boot", .time_namespace_offset_ns = 0, .state_dir = folder_.path()};
  std::optional<Node> node_;
  std::deque<ScriptedAgent> agents_;
};

}  // namespace ndtrace
