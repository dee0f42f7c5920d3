// The node's parts, used from many threads at once as the daemon uses them.

#include "daemon/node/monitor/metrics.h"
#include "tests/daemon/node/scripted_node.h"

namespace ndtrace {
namespace {

using ThreadsTest = NodeTest;

TEST_F(ThreadsTest, AStuckDiskHoldsUpNoBatchAndWhatCannotWaitIsCounted) {
  write_threads_ = 2;
  Restart();
  ScriptedAgent& writer = JoinRecording("job", 0);
  const std::shared_ptr<PartFolder> folder = LockedJob(*node_->jobs.List().front())->running()->folder;
  writer.step = {{.communicator = 1, .function = pb::FUNCTION_ALL_REDUCE}};
  {
    const absl::MutexLock stuck(&folder->manifest_mutex);
    for (size_t sent = 0; sent < 2 * WriteQueue::kMaxOwnerBytes; sent += 1 << 20) {
      now_ += 100 * kMillisecond;
      pb::Batch batch = writer.NextBatch(now_);
      batch.mutable_records()->mutable_meta()->add_notes(std::string(1 << 20, 'a'));
      ASSERT_OK(writer.Send(*node_, batch));
    }
    const pb::ProcessStatus status = Status(kAlice, {})->processes(0);
    EXPECT_EQ(status.state(), pb::PROCESS_RECORDING);
    EXPECT_EQ(status.operations(), writer.steps);
    EXPECT_THAT(status.problem(), ::testing::HasSubstr("disk"));
    EXPECT_EQ(CollectMetrics(node_->jobs, node_->captures).jobs.size(), 1);
    Exit(writer);
    node_->Tick();
  }
  node_->writes.Finish();
  ASSERT_OK_AND_ASSIGN(const PartFiles part, PrepareFetch(node_->jobs, kAlice, {}));
  const pb::ProcessEntry& entry = part.head.manifest().processes(0);
  EXPECT_TRUE(entry.finished());
  EXPECT_EQ(StoredLaunches(part, writer) + entry.tallies(0).lost().at("disk_slow"), writer.produced);
}

TEST_F(ThreadsTest, RecordingsAreWholeWhileJobsComeAndGo) {
  write_threads_ = 4;
  options_.max_processes = 6;
  options_.max_jobs = 4;
  options_.automatic.threshold = 0.5;
  Restart();
  std::atomic<bool> done = false;
  std::vector<std::thread> threads;
  const auto repeat = [&](std::function<void()> work) {
    threads.emplace_back([&done, work = std::move(work)] {
      for (; !done; std::this_thread::sleep_for(std::chrono::microseconds(200))) work();
    });
  };
  for (int rank = 0; rank < 3; ++rank) {
    ScriptedAgent& agent = Join("train", rank);
    repeat([&] { EXPECT_EQ(agent.Send(*node_, agent.NextBatch(now_)), absl::OkStatus()); });
  }
  // These record by themselves or change their job's name, and then exit, so that older ones are forgotten.
  // A start waits for the removal of their recordings, so a slow disk must not be outrun by them.
  std::atomic<int> short_jobs_left = 0;
  for (const uint64_t first : {1'000'000, 2'000'000}) {
    repeat([&, instance = first]() mutable {
      if (--short_jobs_left < 0) return;
      ScriptedAgent agent{.stream = {.uid = kAlice.uid, .pid = static_cast<pid_t>(++instance)}};
      agent.process.set_instance(instance);
      agent.process.set_job(absl::StrCat("short", instance % 5));
      if (instance % 2 == 0) agent.status.set_recording(kSelfStarted), agent.status.set_state(pb::AGENT_RECORDING);
      agent.Connect(*node_).IgnoreError();
      agent.process.set_job("renamed");
      agent.Connect(*node_).IgnoreError();
      agent.status.set_exiting(true);
      agent.Send(*node_, agent.NextBatch(now_)).IgnoreError();
      node_->ingest.Close(agent.stream);
    });
  }
  repeat([&] { node_->Tick(), node_->SaveManifests(); });
  repeat([&] { node_->disk.Sweep(kAlice.uid); });
  repeat([&] { PrepareFetch(node_->jobs, kAlice, {}).IgnoreError(); });
  repeat([&] { node_->stalls.SaveEvidence(), node_->captures.FindSlowedJobs(); });
  repeat([&] { node_->stalls.Snapshot(kAlice, {}).IgnoreError(), CollectMetrics(node_->jobs, node_->captures); });

  // The clock stands still, so no deadline passes however slow the threads are.
  for (int round = 0; round < 10 && !HasFailure(); ++round) {
    short_jobs_left = 16;
    pb::StartRequest start;
    pb::FetchRequest fetch;
    *start.mutable_job() = *fetch.mutable_job() = Named("train");
    EXPECT_EQ(node_->recordings.Start(kAlice, start, {RandomId(), Now()}).value().answered(), 3);
    EXPECT_EQ(node_->recordings.Stop(kAlice, start.job(), Now()).status(), absl::OkStatus());
    const PartFiles part = PrepareFetch(node_->jobs, kAlice, fetch).value();
    for (int rank = 0; rank < 3; ++rank) {
      const pb::ProcessEntry& entry = part.head.manifest().processes(rank);
      EXPECT_TRUE(entry.finished());
      EXPECT_EQ(StoredLaunches(part, agents_[rank]), entry.tallies(0).produced());
    }
  }
  done = true;
  for (std::thread& thread : threads) thread.join();
}

}  // namespace
}  // namespace ndtrace
