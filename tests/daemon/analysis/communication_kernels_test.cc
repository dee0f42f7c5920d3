#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "daemon/analysis/hang/hang.h"
#include "daemon/analysis/report.h"
#include "daemon/digest/call_sampler.h"
#include "daemon/output/export/rank_activities.h"
#include "tests/sim/random.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr char kUnknownKernel[] = "exchange_stage_a";

// Sets NDTRACE_COMMUNICATION_KERNELS for as long as it lives.
struct KernelsVariable {
  explicit KernelsVariable(const char* value) { setenv("NDTRACE_COMMUNICATION_KERNELS", value, 1); }
  ~KernelsVariable() { unsetenv("NDTRACE_COMMUNICATION_KERNELS"); }
};

sim::Config WithUnknownKernel(const sim::Layout& layout, const sim::Fault& fault = {}) {
  return {.layout = layout, .fault = fault, .custom_collective = kUnknownKernel};
}

// "slow_gpu 3" for each finding.
std::vector<std::string> FindingsOf(const Report& report) {
  std::vector<std::string> found;
  for (const Finding& finding : report.findings) {
    found.emplace_back(finding.kind);
    for (const int rank : finding.ranks.global) absl::StrAppend(&found.back(), " ", rank);
  }
  return found;
}

std::vector<int> RanksCountingItAsCommunication(const Timeline& timeline) {
  std::vector<int> ranks;
  for (const Rank& rank : timeline.ranks) {
    for (const pb::KernelTotal& total : rank.head().kernel_totals()) {
      if (rank.name(total.name()) == kUnknownKernel && total.communication()) ranks.push_back(rank.rank);
    }
  }
  return ranks;
}

void RemoveSegmentsBut(const Timeline& timeline, int kept_rank) {
  for (const Rank& rank : timeline.ranks) {
    if (rank.rank == kept_rank) continue;
    for (const std::filesystem::path& segment : rank.files.segments) std::filesystem::remove(segment);
  }
}

TEST(CallSampler, RanksThatBeginApartOnOtherClocksKeepTheSameCalls) {
  sim::Random random({1});
  std::array<CallSampler, 2> samplers;
  constexpr int64_t kOffsetNs = 77 * kSecond;
  int64_t end_ns = kSecond;
  for (int call = 0; call < 20'000; ++call) {
    end_ns += static_cast<int64_t>((call % 100 == 0 ? 20 : 1) * random.Uniform(1, 1.1) * kMillisecond);
    samplers[0].Add({end_ns - 1000, end_ns});
    if (call > 350) samplers[1].Add({end_ns + kOffsetNs - 9000, end_ns + kOffsetNs + random.Below(5000)});
  }
  std::array<pb::KernelTotal, 2> totals;
  for (const int rank : {0, 1}) samplers[rank].CopyTo(totals[rank]);
  const std::vector<SampledCall> first = SampledCalls(totals[0]), second = SampledCalls(totals[1]);
  const auto is_shared = [&](const SampledCall& call) {
    return std::ranges::any_of(second,
                               [&](auto other) { return std::abs(other.end_ns - kOffsetNs - call.end_ns) < 5000; });
  };
  EXPECT_EQ(first.size(), 24);
  EXPECT_GE(std::ranges::count_if(first, is_shared), 20);
}

TEST(UnnamedCommunication, IsFoundAndTheStragglerBehindItNamed) {
  const sim::Fault slow{sim::Fault::kSlowGpu, 3, 0.4};
  std::vector configs = {WithUnknownKernel({.dp = 4}, slow), WithUnknownKernel({.tp = 4}, slow),
                         WithUnknownKernel(k3dLayout, slow), WithUnknownKernel({.dp = 4}, slow)};
  configs[2].record_from = 0.6;
  // Nothing ties these hosts' clocks together.
  configs[3].plugin = false, configs[3].ranks_per_host = 1, configs[3].clock_offset_ns = kSecond;
  for (const sim::Config& config : configs) {
    SCOPED_TRACE(absl::StrCat(config.layout.ToString(), " plugin ", config.plugin));
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config, {}, sim::Detail::kSegments));
    const Timeline& timeline = simulated.timeline;
    EXPECT_THAT(timeline.inferred_kernels, ElementsAre(kUnknownKernel));
    EXPECT_THAT(timeline.warnings, Contains(HasSubstr("Inferred to be communication: the kernel exchange_stage_a")));
    ASSERT_OK_AND_ASSIGN(const Report report, Analyse(timeline));
    EXPECT_THAT(FindingsOf(report), Contains("slow_gpu 3"));

    // The export and the tables classify the segments' kernels by this.
    ASSERT_OK_AND_ASSIGN(const ProcessReader reader, ProcessReader::Open(timeline.ranks[0].files.segments));
    const uint32_t name = reader.definitions().names().size() - 1;
    EXPECT_EQ(
        RankActivities(timeline.ranks[0], reader.definitions()).KindOf({.name = name, .kind = pb::ACTIVITY_KERNEL}),
        Span::kCommunication);
  }
}

TEST(UnnamedCommunication, WithoutAllSegmentsThereIsNoAllClear) {
  const sim::Config config = WithUnknownKernel({.tp = 4}, {sim::Fault::kSlowGpu, 3, 0.4});
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config, {}, sim::Detail::kSegments));
  RemoveSegmentsBut(simulated.timeline, 1);
  ASSERT_OK_AND_ASSIGN(const Timeline timeline, Timeline::Open(simulated.folder->path(), {}));
  EXPECT_THAT(RanksCountingItAsCommunication(timeline), IsEmpty());
  EXPECT_THAT(timeline.warnings, Contains(HasSubstr("kernel exchange_stage_a as compute")));
  ASSERT_OK_AND_ASSIGN(const Report report, Analyse(timeline));
  EXPECT_EQ(report.verdict.outcome, Verdict::kWaitsCountAsCompute);
}

TEST(UnnamedCommunication, NoComputeKernelIsTakenForIt) {
  for (const uint64_t seed : Seeds(1, 40)) {
    sim::Config config = RandomJob(seed, 8);
    config.fault = sim::RandomFault(config.layout, seed);
    config.noise = seed % 3;
    if (seed % 4 == 0) config.ranks_per_host = 2, config.clock_offset_ns = kSecond, config.plugin = seed % 8 == 0;
    ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(config));
    EXPECT_THAT(simulated.timeline.miscounted_kernels, IsEmpty()) << "seed " << seed;
  }
}

TEST(Classification, TheDaemonsVariableHoldsWhereverTheCaptureIsRead) {
  std::optional<KernelsVariable> variable("stage_a");
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(WithUnknownKernel({.tp = 4}), {}, sim::Detail::kSegments));
  variable.reset();
  RemoveSegmentsBut(simulated.timeline, 1);
  for (const bool has_digest : {true, false}) {
    if (!has_digest) std::filesystem::remove(simulated.timeline.ranks[1].files.digest);
    ASSERT_OK_AND_ASSIGN(const Timeline timeline, Timeline::Open(simulated.folder->path(), {}));
    EXPECT_THAT(RanksCountingItAsCommunication(timeline), ElementsAre(0, 1, 2, 3));
    ASSERT_OK_AND_ASSIGN(const Report report, Analyse(timeline));
    EXPECT_EQ(report.verdict.outcome, Verdict::kNoStraggler);
  }
}

TEST(Classification, TheReadersVariableHoldsForAllRanksOrForNone) {
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(WithUnknownKernel({.tp = 4}), {}, sim::Detail::kSegments));
  const KernelsVariable variable("stage_a");
  ASSERT_OK_AND_ASSIGN(const Timeline whole, Timeline::Open(simulated.folder->path(), {}));
  EXPECT_THAT(RanksCountingItAsCommunication(whole), ElementsAre(0, 1, 2, 3));
  RemoveSegmentsBut(whole, 1);
  ASSERT_OK_AND_ASSIGN(const Timeline partial, Timeline::Open(simulated.folder->path(), {}));
  EXPECT_THAT(RanksCountingItAsCommunication(partial), IsEmpty());
  EXPECT_THAT(partial.miscounted_kernels, ElementsAre(kUnknownKernel));
}

TEST(Classification, ARankWhoseDaemonKnewLessIsNotCompared) {
  std::optional<KernelsVariable> variable("stage_a");
  ASSERT_OK_AND_ASSIGN(const Simulated simulated, Simulate(WithUnknownKernel({.tp = 4})));
  variable.reset();
  ASSERT_OK(WriteDigestFile(simulated.timeline.ranks[1].files.digest, std::array{sim::DigestOf(simulated.job, 1)}));
  ASSERT_OK_AND_ASSIGN(const Timeline timeline, Timeline::Open(simulated.folder->path(), {}));
  EXPECT_THAT(timeline.warnings, Contains(HasSubstr("The digests of rank 1 differ")));
  ASSERT_OK_AND_ASSIGN(const Report report, Analyse(timeline));
  EXPECT_THAT(FindingsOf(report), IsEmpty());
  EXPECT_EQ(report.verdict.outcome, Verdict::kIncompleteRanks);
}

TEST(LostActivities, OnlyALossThatCouldMatterKeepsARankFromBeingCompared) {
  for (const auto& [slowness, lost, outcome] :
       {std::tuple{0.0, 1, Verdict::kNoStraggler}, {0.5, 1, Verdict::kFault}, {0.0, 200, Verdict::kIncompleteRanks}}) {
    ASSERT_OK_AND_ASSIGN(const Simulated simulated,
                         Simulate({.layout = k3dLayout, .fault = {sim::Fault::kSlowGpu, 5, slowness}}));
    Digest digest = sim::DigestOf(simulated.job, 5);
    digest.head.set_wild_activities(lost);
    ASSERT_OK(WriteDigestFile(simulated.timeline.ranks[5].files.digest, std::array{digest}));
    ASSERT_OK_AND_ASSIGN(const Timeline timeline, Timeline::Open(simulated.folder->path(), {}));
    ASSERT_OK_AND_ASSIGN(const Report report, Analyse(timeline));
    EXPECT_EQ(report.lost_records, lost);
    EXPECT_EQ(report.verdict.outcome, outcome) << lost << " lost";
  }
}

// Each rank is in the kernel of that name, or idle if it has none.
Hang HangIn(const std::vector<std::string>& kernels, const CommunicationNames& names = {}) {
  pb::JobSnapshot snapshot;
  pb::HostSnapshot& host = *snapshot.add_hosts();
  for (const std::string& kernel : kernels) {
    pb::ProcessSnapshot& process = *host.add_processes();
    process.set_rank(host.processes_size() - 1);
    process.set_quiet_ns(30 * kSecond);
    process.add_communicators()->set_rank(process.rank());
    process.mutable_device()->set_state(kernel.empty() ? pb::GpuSnapshot::IDLE : pb::GpuSnapshot::STUCK);
    process.mutable_device()->set_kernel(kernel);
  }
  return AnalyseHang(snapshot, names).value();
}

// "cause root", or "cause" and the candidates in brackets.
std::vector<std::string> CausesOf(const Hang& hang) {
  std::vector<std::string> causes;
  for (const HangFinding& finding : hang.findings) {
    causes.push_back(finding.cause);
    for (const int rank : finding.ranks) absl::StrAppend(&causes.back(), " ", rank);
    for (const int rank : finding.candidates) absl::StrAppend(&causes.back(), " (", rank, ")");
  }
  return causes;
}

TEST(HangOutsideNccl, RanksThatWaitInAnotherLibrarysKernelAreVictims) {
  const std::string known = "multimem_all_reduce_kernel", unknown = kUnknownKernel;
  EXPECT_THAT(CausesOf(HangIn({known, "", known})), ElementsAre("never_entered 1"));
  EXPECT_THAT(CausesOf(HangIn({known, "", ""})), ElementsAre("never_entered (1) (2)"));
  EXPECT_THAT(CausesOf(HangIn({known, known})), ElementsAre("none_finished (0) (1)"));
  EXPECT_THAT(CausesOf(HangIn({unknown, ""}, {.decided = {{unknown, true}}})), ElementsAre("never_entered 1"));
  EXPECT_THAT(CausesOf(HangIn({unknown, "gemm", unknown})), ElementsAre("stuck_kernel 1"));
  const Hang inferred = HangIn({unknown, "", unknown});
  EXPECT_THAT(CausesOf(inferred), ElementsAre("never_entered 1"));
  EXPECT_THAT(inferred.warnings, ElementsAre(HasSubstr("exchange_stage_a, so it is inferred")));
}

TEST(HangOutsideNccl, AKernelThatNothingShowsToWaitIsStuck) {
  EXPECT_THAT(CausesOf(HangIn({kUnknownKernel, ""})), ElementsAre("stuck_kernel 0"));
  EXPECT_THAT(CausesOf(HangIn({"gemm", "gemm", ""})), ElementsAre("stuck_kernel 0", "stuck_kernel 1"));
  EXPECT_THAT(HangIn({kUnknownKernel, kUnknownKernel}).warnings, ElementsAre(HasSubstr("If it communicates")));
}

}  // namespace
}  // namespace ndtrace
