#include "daemon/digest/span_builder.h"

#include <algorithm>
#include <array>

#include "daemon/digest/digest_file.h"
#include "daemon/digest/period.h"
#include "daemon/store/kernel_kinds.h"
#include "tests/sim/random.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;

enum TestName : uint32_t { kGemm = 1, kAdam, kNccl };

Digest Build(std::vector<Work> works, std::vector<int64_t> range_edges_ns = {}) {
  SpanBuilder::Context context{.kinds = {Span::kCompute, Span::kCompute, Span::kOptimizer, Span::kCommunication},
                               .range_edges_ns = std::move(range_edges_ns)};
  context.threads.Set(2, 0, /*autograd=*/true);
  std::ranges::stable_sort(works, {}, &Work::start_ns);
  SpanBuilder builder(context);
  for (const Work& work : works) builder.Add(work);
  Digest digest;
  builder.Finish(digest);
  return digest;
}

int64_t SumOver(const Digest& digest, int64_t Span::*field) {
  int64_t sum = 0;
  for (const Span& span : digest.spans) sum += span.*field;
  return sum;
}

TEST(SpanBuilder, TotalsEqualABruteForceUnion) {
  for (const uint64_t seed : Seeds(0, 300)) {
    SCOPED_TRACE(seed);
    sim::Random random({seed});
    enum Use { kComputing = 1, kCommunicating = 2, kCopying = 4 };
    std::array<int, 600> uses{};
    std::vector<Work> works;
    int64_t first_ns = uses.size();
    int64_t last_ns = 0;
    for (int64_t order = 1 + random.Below(40); order > 0; --order) {
      Work& work = works.emplace_back(Work{.start_ns = 1 + random.Below(500), .order = order});
      work.end_ns = work.start_ns + random.Below(random.Pick({2, 10, 90}));
      work.thread = 1 + random.Below(2);
      work.name = random.Pick({kGemm, kGemm, kAdam, kNccl, kNccl});
      work.kind = random.Pick({pb::ACTIVITY_KERNEL, pb::ACTIVITY_KERNEL, pb::ACTIVITY_KERNEL, pb::ACTIVITY_COPY});
      const Use use = work.kind != pb::ACTIVITY_KERNEL ? kCopying : work.name == kNccl ? kCommunicating : kComputing;
      for (int64_t ns = work.start_ns; ns < work.end_ns; ++ns) uses[ns] |= use;
      first_ns = std::min(first_ns, work.start_ns);
      last_ns = std::max(last_ns, work.end_ns);
    }
    const auto with = [&](int mask) {
      return std::ranges::count_if(uses, [&](int use) { return (use & mask) == mask; });
    };
    const int64_t idle_ns = std::count(uses.begin() + first_ns, uses.begin() + last_ns, 0);

    const Digest digest = Build(works);
    EXPECT_EQ(digest.head.first_start_ns(), first_ns);
    EXPECT_EQ(digest.head.last_end_ns(), last_ns);
    EXPECT_EQ(digest.head.idle_ns(), idle_ns);
    EXPECT_EQ(digest.head.compute_ns(), with(kComputing));
    EXPECT_EQ(digest.head.communication_ns(), with(kCommunicating));
    EXPECT_EQ(digest.head.hidden_ns(), with(kComputing | kCommunicating));
    EXPECT_EQ(SumOver(digest, &Span::busy_ns), with(kComputing));
    EXPECT_EQ(SumOver(digest, &Span::exposed_ns), with(kCommunicating) - with(kComputing | kCommunicating));
    EXPECT_EQ(SumOver(digest, &Span::idle_host_ns) + SumOver(digest, &Span::idle_stream_ns), idle_ns);
    for (const Span& span : digest.spans) {
      if (!span.communicates()) continue;
      EXPECT_EQ(span.hidden_ns, std::count_if(uses.begin() + span.start_ns, uses.begin() + span.end_ns(),
                                              [](int use) { return (use & kComputing) != 0; }));
    }
  }
}

Work KernelAt(int64_t launch_us, int64_t start_us, uint32_t name = kGemm, uint32_t thread = 1) {
  return {.start_ns = start_us * kMicrosecond,
          .end_ns = (start_us + 100) * kMicrosecond,
          .launch_ns = launch_us * kMicrosecond,
          .order = launch_us,
          .name = name,
          .thread = thread};
}

TEST(SpanBuilder, TellsALateLaunchFromAWaitingStream) {
  const Digest late = Build({KernelAt(1, 100), KernelAt(1'190, 1'200)});
  EXPECT_EQ(SumOver(late, &Span::idle_host_ns), kMillisecond);
  const Digest waiting = Build({KernelAt(1, 100), KernelAt(2, 1'200)});
  EXPECT_EQ(SumOver(waiting, &Span::idle_stream_ns), kMillisecond);
}

TEST(SpanBuilder, CutsAtCommunicationThreadsRangesAndTheOptimizer) {
  const Digest digest = Build({KernelAt(1, 100), KernelAt(2, 200), KernelAt(3, 300, kNccl), KernelAt(4, 400),
                               KernelAt(6, 500), KernelAt(7, 600, kGemm, 2), KernelAt(8, 700), KernelAt(9, 800, kAdam)},
                              {5 * kMicrosecond});
  std::vector<int> kernels;
  for (const Span& span : digest.spans) kernels.push_back(span.kernels);
  ASSERT_THAT(kernels, ElementsAre(2, 1, 1, 1, 1, 1, 1));
  EXPECT_TRUE(digest.spans[4].has(Span::kAutograd));
}

TEST(Simulator, MakesTheSameDigestsWithAndWithoutSegments) {
  ASSERT_OK_AND_ASSIGN(const sim::Job job, sim::Job::Run({.layout = k3dLayout, .record_from = 0.5, .ranges = true}));
  const TempFolder folder;
  ASSERT_OK(sim::WriteCapture(job, folder.path(), sim::Detail::kSegments));
  ASSERT_OK_AND_ASSIGN(const Timeline timeline, Timeline::Open(folder.path(), {}));
  const auto encode = [](const Digest& digest) {
    pb::DigestRows rows;
    EncodeRows(digest.spans, *rows.mutable_spans());
    EncodeRows(digest.operations, *rows.mutable_operations());
    EncodeRows(digest.ranges, *rows.mutable_ranges());
    return rows.SerializeAsString();
  };
  ASSERT_EQ(timeline.ranks.size(), 8);
  for (const Rank& rank : timeline.ranks) {
    ASSERT_OK_AND_ASSIGN(const Digest stored, rank.digest.ReadRows());
    const Digest direct = sim::DigestOf(job, rank.rank);
    EXPECT_TRUE(encode(stored) == encode(direct));
    EXPECT_THAT(rank.head().stored(), ::testing::ElementsAreArray(direct.head.stored()));
    EXPECT_EQ(rank.head().unattributed(), 0);
  }
}

}  // namespace
}  // namespace ndtrace
