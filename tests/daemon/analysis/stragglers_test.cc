// The detectors on profiles that are written by hand, with the jitter of real jobs. Times are in milliseconds.

#include <random>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "daemon/analysis/detectors/detector.h"
#include "daemon/output/next_action.h"
#include "daemon/output/sentences.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// Each rank computes for 100 of a step's 150, give or take 1.5%, and waits 4 for its host.
class ProfiledJob {
 public:
  static constexpr int kSteps = 30;

  explicit ProfiledJob(const sim::Layout& layout, uint64_t seed = 1)
      : simulated_(Simulate({.layout = layout, .steps = 3}).value()), random_(seed) {
    simulated_.timeline.steps.assign(kSteps, {});
    profiles_.resize(layout.world_size());
    for (RankProfile& profile : profiles_) {
      profile.launch_delay_ns = 1;
      for (int step = 0; step < kSteps; ++step) {
        const Breakdown time{.compute = Around(100e6, 0.015), .idle_host = Around(4e6, 0.2)};
        profile.steps.push_back(
            {.present = true, .blocks = 1e6, .kernels = 1000, .time = time, .late_ns = time.idle_host});
      }
    }
  }

  Timeline& timeline() { return simulated_.timeline; }
  StepProfile& at(int rank, int step) { return profiles_[rank].steps[step]; }
  double Uniform(double low, double high) { return low + (high - low) * static_cast<double>(random_() % 10'000) / 1e4; }

  // In one long gap, or in many short ones.
  void Pause(int rank, int step, double ms) {
    Drag(rank, step, ms);
    at(rank, step).paused_ns += (ms - kThresholds.ordinary_gap_share * 150) * 1e6;
  }
  void Drag(int rank, int step, double ms) {
    at(rank, step).time.idle_host += ms * 1e6;
    at(rank, step).late_ns += ms * 1e6;
  }
  void VaryBatches() {
    ForEachRankAndStep([&](int rank, int step) {
      const double size = Uniform(0.5, 1.5);
      at(rank, step).blocks *= size;
      at(rank, step).time.compute *= std::pow(size, 1.2) * Around(1, 0.04);
    });
  }
  void ForEachRankAndStep(auto visit) {
    for (int rank = 0; rank < profiles_.size(); ++rank) {
      for (int step = 0; step < kSteps; ++step) visit(rank, step);
    }
  }

  std::vector<Finding> Findings() const {
    const std::vector<int> steps = SteadySteps(simulated_.timeline);
    std::vector<Finding> findings;
    for (const Detector detect : RegisteredDetectors())
      std::ranges::copy(detect({simulated_.timeline, profiles_, {}, steps, 150e6, 150e6}).findings,
                        std::back_inserter(findings));
    // These profiles have no gradient reductions.
    std::erase_if(findings, [](const Finding& finding) { return finding.kind == "lost_overlap"; });
    return findings;
  }
  // Such as "slow_host ranks=1 steps=4,9".
  std::vector<std::string> Found() const {
    std::vector<std::string> found;
    for (const Finding& finding : Findings()) {
      found.push_back(absl::StrCat(std::string(finding.kind), " ranks=", FormatNumberList(finding.ranks.global),
                                   " steps=", FormatNumberList(finding.steps)));
    }
    return found;
  }

 private:
  double Around(double value, double deviation) {
    return value * (1 + deviation * (Uniform(-1, 1) + Uniform(-1, 1) + Uniform(-1, 1)));
  }

  Simulated simulated_;
  std::mt19937_64 random_;
  std::vector<RankProfile> profiles_;
};

// Two peers, many, and none but other stages.
class Stragglers : public ::testing::TestWithParam<sim::Layout> {};
INSTANTIATE_TEST_SUITE_P(, Stragglers,
                         ::testing::Values(sim::Layout{.dp = 2}, sim::Layout{.dp = 3}, sim::Layout{.dp = 8}, k3dLayout,
                                           sim::Layout{.pp = 4, .microbatches = 4}));

TEST_P(Stragglers, JitterAloneIsNoFinding) {
  for (const uint64_t seed : Seeds(1, 4)) {
    ProfiledJob job(GetParam(), seed);
    EXPECT_THAT(job.Found(), IsEmpty());
    // The slowest host of the moment has all the idle time.
    job.ForEachRankAndStep(
        [&](int rank, int step) { job.Drag(rank, step, job.Uniform(0, 1) < 0.4 ? job.Uniform(10, 45) : 0); });
    EXPECT_THAT(job.Found(), IsEmpty()) << "seed " << seed;
  }
}

TEST_P(Stragglers, ASteadyHostDelayOfATenthIsNamed) {
  for (const auto delay : {&ProfiledJob::Pause, &ProfiledJob::Drag}) {
    ProfiledJob job(GetParam());
    for (int step = 0; step < ProfiledJob::kSteps; ++step) (job.*delay)(1, step, 15);
    EXPECT_THAT(job.Found(), ElementsAre("slow_host ranks=1 steps=0-29"));
  }
}

TEST_P(Stragglers, PeriodicAndOccasionalPausesAreNamedWithTheirSteps) {
  for (const std::vector<int>& steps : {std::vector{4, 9, 14, 19, 24, 29}, std::vector{7, 18},
                                        std::vector{1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29}}) {
    ProfiledJob job(GetParam());
    for (const int step : steps) job.Pause(1, step, 450.0 / steps.size());
    EXPECT_THAT(job.Found(), ElementsAre("slow_host ranks=1 steps=" + FormatNumberList(steps)));
  }
}

TEST_P(Stragglers, AFaultThatBeginsMidwayIsNamedWithItsFirstStep) {
  ProfiledJob host(GetParam()), gpu(GetParam());
  for (int step = 18; step < ProfiledJob::kSteps; ++step) host.Drag(1, step, 20), gpu.at(1, step).time.compute *= 1.15;
  EXPECT_THAT(host.Found(), ElementsAre("slow_host ranks=1 steps=18-29"));
  ASSERT_THAT(gpu.Found(), ElementsAre("slow_gpu ranks=1 steps=18-29"));
  EXPECT_THAT(FindingSummary(gpu.timeline(), gpu.Findings().front()), HasSubstr(" from step 18 on"));
}

TEST_P(Stragglers, AGpuThatIsSlowNowAndThenIsNamed) {
  ProfiledJob job(GetParam());
  for (const int step : {2, 8, 9, 17, 26}) job.at(1, step).time.compute *= 1.5;
  ASSERT_THAT(job.Found(), ElementsAre("slow_gpu ranks=1 steps=2,8-9,17,26"));
  const Finding finding = job.Findings().front();
  EXPECT_THAT(FindingSummary(job.timeline(), finding), HasSubstr(" in steps 2,8-9,17,26"));
}

TEST_P(Stragglers, PausesThatMoveFromRankToRankBlameNone) {
  ProfiledJob job(GetParam());
  for (int turn = 0; turn < 8; ++turn) job.Pause(turn % GetParam().world_size(), 3 * turn, 120);
  ASSERT_THAT(job.Found(), ElementsAre("slow_host ranks= steps=0,3,6,9,12,15,18,21"));
  EXPECT_THAT(NextAction(job.Findings().front()), HasSubstr("garbage collection"));
  EXPECT_EQ(job.Findings().front().cause, "");
}

TEST_P(Stragglers, OnePauseIsNoFinding) {
  ProfiledJob job(GetParam());
  job.Pause(1, 12, 900);
  EXPECT_THAT(job.Found(), IsEmpty());
}

TEST(Hosts, ADelayThatNobodyWaitedForIsNoFinding) {
  ProfiledJob job(k3dLayout);
  for (int step = 0; step < ProfiledJob::kSteps; ++step) job.Pause(1, step, 30), job.at(1, step).late_ns = 1e6;
  EXPECT_THAT(job.Found(), IsEmpty());
}

TEST(Hosts, OnlyASmallDelayNeedsTheReplayToConfirmIt) {
  for (const auto& [ms, least_saving] : {std::pair{6.5, 0.02}, std::pair{15.0, 0.0}}) {
    ProfiledJob job({.dp = 4});
    job.ForEachRankAndStep([&](int rank, int step) { job.at(rank, step).time.compute /= 4; });
    for (int step = 0; step < ProfiledJob::kSteps; ++step) job.Drag(1, step, ms);
    ASSERT_THAT(job.Found(), ElementsAre("slow_host ranks=1 steps=0-29"));
    EXPECT_EQ(job.Findings().front().least_saving, least_saving);
  }
}

TEST(Hosts, TheBarelySlowestOfALaunchBoundJobIsNoFinding) {
  ProfiledJob job({.tp = 2});
  job.ForEachRankAndStep([&](int rank, int step) {
    job.at(rank, step).time.compute /= 5;
    job.at(rank, step).host_busy_ns = rank == 1 ? 104e6 : 100e6;
    if (rank == 1) job.Drag(rank, step, 30);
  });
  EXPECT_THAT(job.Found(), IsEmpty());
  for (int step = 0; step < ProfiledJob::kSteps; ++step) job.at(1, step).host_busy_ns = 130e6;
  EXPECT_THAT(job.Found(), ElementsAre("slow_host ranks=1 steps=0-29"));
}

TEST(Hosts, TwoShortPausesAreNoFinding) {
  ProfiledJob job({.dp = 4});
  for (const int step : {20, 21}) job.Pause(2, step, 80);
  EXPECT_THAT(job.Found(), IsEmpty());
}

TEST(Hosts, RanksThatPauseTogetherAreAllNamed) {
  ProfiledJob job({.dp = 8});
  job.ForEachRankAndStep([&](int rank, int step) {
    if (rank >= 4 && step % 10 == 5) job.Pause(rank, step, 200);
  });
  EXPECT_THAT(job.Found(), ElementsAre("slow_host ranks=4-7 steps=5,15,25"));
}

TEST(Hosts, ASlowLoaderIsNamedAmongHostsThatJitter) {
  ProfiledJob job(k3dLayout);
  job.ForEachRankAndStep([&](int rank, int step) {
    job.Drag(rank, step, job.Uniform(0, 1) < 0.4 ? job.Uniform(10, 45) : 0);
    if (rank == 2) job.Pause(rank, step, 15);
  });
  EXPECT_THAT(job.Found(), ElementsAre("slow_host ranks=2 steps=0-29"));
}

TEST(VaryingBatches, BlameNoRankButHideNoSlowGpu) {
  for (const uint64_t seed : Seeds(1, 5)) {
    ProfiledJob job({.dp = 4}, seed);
    job.VaryBatches();
    EXPECT_THAT(job.Found(), ElementsAre("data_imbalance ranks= steps=0-29")) << "seed " << seed;
    for (int step = 0; step < ProfiledJob::kSteps; ++step) job.at(3, step).time.compute *= 1.2;
    EXPECT_THAT(job.Found(), ElementsAre(HasSubstr("slow_gpu ranks=3 "), "data_imbalance ranks= steps=0-29"))
        << "seed " << seed;
  }
}

TEST(VaryingBatches, OwnThePausesForNewShapesButNoOthers) {
  ProfiledJob job({.dp = 4});
  job.VaryBatches();
  job.ForEachRankAndStep([&](int rank, int step) {
    if (job.Uniform(0, 1) < 0.4) job.Pause(rank, step, 100), job.at(rank, step).new_shape_ns = 100e6;
  });
  ASSERT_THAT(job.Found(), ElementsAre("data_imbalance ranks= steps=0-29"));
  EXPECT_EQ(job.Findings().front().evidence.back().name, "new_shape_pauses");
  for (const int step : {5, 15, 25}) job.Pause(2, step, 300);
  EXPECT_THAT(job.Found(), ElementsAre("data_imbalance ranks= steps=0-29", "slow_host ranks=2 steps=5,15,25"));
}

TEST(VaryingBatches, AreCalledExpertsWhereTokensOnlyMoveBetweenRanks) {
  ProfiledJob job({.dp = 4, .ep = 4});
  job.ForEachRankAndStep([&](int rank, int step) {
    const double size = std::array{1.25, 0.85, 1.0, 0.9}[(rank + step) % 4];
    job.at(rank, step).blocks *= size, job.at(rank, step).time.compute *= size;
  });
  ASSERT_THAT(job.Found(), ElementsAre("data_imbalance ranks= steps=0-29"));
  EXPECT_THAT(FindingSummary(job.timeline(), job.Findings().front()), HasSubstr("experts get unequal"));
}

TEST(Gpus, AFewMoreKernelsOrOtherGridsHideNoSlowRank) {
  for (const double blocks : {0.9, 1.0, 1.04}) {
    ProfiledJob job({.dp = 4});
    job.timeline().mesh.axes[kPp].known = false;
    for (int step = 0; step < ProfiledJob::kSteps; ++step) {
      StepProfile& own = job.at(0, step);
      own.kernels += 24, own.blocks *= blocks, own.time.compute *= 1.15;
    }
    EXPECT_THAT(job.Found(), ElementsAre("slow_gpu ranks=0 steps=0-29")) << blocks;
  }
}

// Gives each rank a GEMM and a lookup, with these factors on rank 0's times.
void SetKernelTotals(Timeline& timeline, double gemm, double lookup) {
  for (Rank& rank : timeline.ranks) {
    pb::DigestHead& head = rank.digest.head;
    head.clear_kernel_totals();
    head.set_compute_ns(0);
    for (const auto& [name, ns] : {std::pair("gemm", 80e6 * (rank.index == 0 ? gemm : 1)),
                                   std::pair("split_embedding_forward", 20e6 * (rank.index == 0 ? lookup : 1))}) {
      pb::KernelTotal& total = *head.add_kernel_totals();
      total.set_name(head.meta().names_size());
      total.set_total_ns(static_cast<int64_t>(ns));
      head.mutable_meta()->add_names(name);
      head.set_compute_ns(head.compute_ns() + total.total_ns());
    }
  }
}

TEST(Gpus, SlownessThatIsConfinedToLookupsIsTheData) {
  ProfiledJob job({.dp = 4});
  for (int step = 0; step < ProfiledJob::kSteps; ++step) job.at(0, step).time.compute *= 1.2;
  SetKernelTotals(job.timeline(), 1, 2);
  ASSERT_THAT(job.Found(), ElementsAre("data_imbalance ranks=0 steps=0-29"));
  EXPECT_EQ(job.Findings().front().cause, "data_dependent_kernels");
  for (const auto& [gemm, lookup] : {std::pair(1.2, 1.2), std::pair(1.25, 1.0)}) {
    SetKernelTotals(job.timeline(), gemm, lookup);
    EXPECT_THAT(job.Found(), ElementsAre("slow_gpu ranks=0 steps=0-29"));
  }
}

TEST(Gpus, ASmallerShareIsTheCauseWhateverTheGrids) {
  ProfiledJob job({.dp = 4});
  pb::Setting& setting = *job.timeline().ranks[2].digest.head.mutable_meta()->mutable_process()->add_settings();
  setting.set_name("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
  setting.set_value("80");
  for (int step = 0; step < ProfiledJob::kSteps; ++step)
    job.at(2, step).time.compute *= 1.2, job.at(2, step).blocks *= 1.3;
  ASSERT_THAT(job.Found(), ElementsAre("slow_gpu ranks=2 steps=0-29"));
  EXPECT_EQ(job.Findings().front().cause, "shared_gpu");
}

}  // namespace
}  // namespace ndtrace
