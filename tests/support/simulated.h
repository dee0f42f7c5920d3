#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "daemon/timeline/timeline.h"
#include "tests/sim/recording.h"
#include "tests/support/test_util.h"

namespace ndtrace {

// With --gtest_shuffle, each --gtest_repeat draws other seeds.
inline std::vector<uint64_t> Seeds(uint64_t first, size_t count) {
  const uint64_t round = GTEST_FLAG_GET(shuffle) ? ::testing::UnitTest::GetInstance()->random_seed() : 0;
  std::vector<uint64_t> seeds(count);
  std::iota(seeds.begin(), seeds.end(), first + 10'000 * round);
  return seeds;
}

// A simulated job beside the timeline of its capture.
struct Simulated {
  std::unique_ptr<TempFolder> folder;
  sim::Job job;
  Timeline timeline;

  // The instruction that launched a span's first activity. All hosts must share a clock.
  size_t InstructionOf(int rank, const Span& span) const {
    const std::span<const sim::Timing> timings = job.timings(rank);
    return std::ranges::upper_bound(timings, span.launch_ns, {}, &sim::Timing::launch_ns) - timings.begin() - 1;
  }

  // Calls visit(rank timeline, span, instruction, timing) for each span of each rank.
  void ForEachSpan(const auto& visit) const {
    for (size_t index = 0; index < timeline.ranks.size(); ++index) {
      const int rank = timeline.ranks[index].rank;
      ASSERT_OK_AND_ASSIGN(const RankTimeline loaded, timeline.Load(index));
      for (size_t span = 0; span < loaded.digest.spans.size() && !::testing::Test::HasFailure(); ++span) {
        const size_t at = InstructionOf(rank, loaded.digest.spans[span]);
        visit(loaded, span, job.program(rank)[at], job.timings(rank)[at]);
        if (::testing::Test::HasFailure()) {
          ADD_FAILURE() << "at span " << span << " of rank " << rank << ", seed " << job.config().seed << ", "
                        << job.layout().ToString();
        }
      }
    }
  }
};

inline absl::StatusOr<Simulated> Simulate(const sim::Config& config, const TimelineOptions& options = {},
                                          sim::Detail detail = sim::Detail::kDigests) {
  auto folder = std::make_unique<TempFolder>();
  NDT_ASSIGN_OR_RETURN(sim::Job job, sim::Job::Run(config));
  NDT_RETURN_IF_ERROR(sim::WriteCapture(job, folder->path(), detail));
  NDT_ASSIGN_OR_RETURN(Timeline timeline, Timeline::Open(folder->path(), options));
  return Simulated{std::move(folder), std::move(job), std::move(timeline)};
}

// Fails the test for anything that the mesh states wrongly, and returns whether it states everything.
inline bool CheckMesh(const Simulated& simulated) {
  const sim::Layout& layout = simulated.job.layout();
  const Mesh& mesh = simulated.timeline.mesh;
  const std::array sizes = {layout.pp, layout.dp, layout.cp, layout.tp, layout.ep};
  bool full = true;
  for (const Axis axis : {kPp, kDp, kCp, kTp, kEp}) {
    full &= mesh.known(axis);
    // An axis that is not shown is a claim only once all ranks are accounted for.
    if (!mesh.known(axis) || (!mesh.shown(axis) && !mesh.known(kDp))) continue;
    bool right = mesh.size(axis) == sizes[axis];
    for (int rank = 0; rank < layout.world_size() && right; ++rank) {
      right = mesh.Coordinate(GlobalRank{rank}, axis) == simulated.job.Coordinate(rank, axis);
    }
    EXPECT_TRUE(right) << AxisName(axis) << " in " << mesh.ToString() << " for seed " << simulated.job.config().seed
                       << ", " << layout.ToString();
  }
  return full;
}

// Every other one is recorded from the middle of one step to the middle of another.
inline sim::Config RandomJob(uint64_t seed, int max_ranks) {
  sim::Config config{.layout = sim::RandomLayout(seed, max_ranks), .seed = seed, .steps = 4};
  if (seed % 2 == 1) {
    config.steps = 6;
    config.record_from = 1.1 + 0.1 * (seed / 2 % 8);
    config.record_to = 5.2 + 0.1 * (seed / 2 % 5);
  }
  return config;
}

inline constexpr sim::Layout k3dLayout = {.pp = 2, .dp = 2, .tp = 2, .microbatches = 4};

}  // namespace ndtrace
