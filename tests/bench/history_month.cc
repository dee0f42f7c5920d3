// Writes a simulated month of jobs into a daemon's state folder, as its HistoryStore would have. history.py uses it.
//
//   history-month STATE_DIR

#include <cstdio>
#include <random>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "daemon/node/history/events.h"
#include "daemon/node/history/job_tracker.h"
#include "daemon/node/history/store.h"

namespace ndtrace {
namespace {

constexpr int kJobsADay = 1000;
constexpr int kDays = 31;
constexpr int kGpus = 8;
constexpr int64_t kJobNs = 86'400 * kSecond / kJobsADay;

// Each has a rank on every GPU and the longest series of steps. One in ten slows and stalls.
pb::JobRecord SimulatedJob(int number, int64_t end_ns, std::mt19937_64& random) {
  pb::JobRecord job;
  job.set_id(random());
  job.set_name(absl::StrFormat("train-%d", number));
  job.set_uid(getuid());
  job.set_world_size(kGpus);
  job.mutable_condition()->set_start_wall_ns(end_ns - kJobNs);
  job.mutable_condition()->set_end_wall_ns(end_ns);
  job.set_seen_wall_ns(end_ns);
  for (int rank = 0; rank < kGpus; ++rank) {
    job.add_ranks()->set_rank(rank);
    job.mutable_ranks(rank)->set_gpu(absl::StrFormat("GPU-00000000-0000-0000-0000-%012x", rank));
    job.add_instances(random());
  }
  for (int point = 1; point < kMaxStepPoints; ++point) {
    job.mutable_steps()->add_end_ms(kJobNs / kMaxStepPoints / kMillisecond);
    job.mutable_steps()->add_steps(3);
    job.mutable_steps()->add_step_us(110'000 + random() % 20'000);
  }
  if (number % 10 != 0) return job;
  const HangRoot root{.rank = GlobalRank{3}, .host = HostName(), .gpu = job.ranks(3).gpu()};
  const Hang hang{.summary = std::string(300, 'x'), .findings = {{.ranks = {root.rank}, .roots = {root}}}};
  for (pb::Event event : {SlowdownEvent(kSecond, 6 * kSecond), StallEvent(hang)}) {
    event.set_wall_ns(end_ns - kSecond);
    AddEvent(event, job);
  }
  return job;
}

int Main(int argc, char** argv) {
  if (argc != 2) return std::fputs("usage: history-month STATE_DIR\n", stderr), 2;
  const HistoryStore store(std::filesystem::path(argv[1]) / kHistoryFile, {.max_bytes = kDefaultHistoryMib << 20}, {});
  std::mt19937_64 random(1);
  const int64_t now_ns = absl::GetCurrentTimeNanos();
  for (int number = 1; number <= kDays * kJobsADay; ++number) {
    const pb::JobRecord job = SimulatedJob(number, now_ns - (kDays * kJobsADay - number) * kJobNs, random);
    store.Put({HistoryRow::kJob, job.id(), job.uid(), job.name(), job.seen_wall_ns(), job.SerializeAsString()});
    while (number % kJobsADay == 0 && store.state().queued_rows > 0) {
      if (!store.state().problem.empty()) return std::fprintf(stderr, "%s\n", store.state().problem.c_str()), 1;
      absl::SleepFor(absl::Milliseconds(1));
    }
  }
  return 0;
}

}  // namespace
}  // namespace ndtrace

int main(int argc, char** argv) { return ndtrace::Main(argc, argv); }
