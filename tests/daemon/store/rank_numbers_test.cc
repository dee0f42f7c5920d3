#include "daemon/store/rank_numbers.h"

#include <deque>
#include <numeric>
#include <random>

#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;

class RankNumbersTest : public ::testing::Test {
 protected:
  struct Place {
    uint64_t hash;
    int rank;
    int size;
  };

  void Add(std::optional<int> launcher_rank, const std::vector<Place>& places, int gpu = 0, int gpus = 1) {
    RankEvidence& own = evidence_.emplace_back(RankEvidence{launcher_rank, gpu, gpus});
    for (const Place& place : places) {
      pb::Communicator& communicator = communicators_.emplace_back();
      communicator.set_hash(place.hash);
      communicator.set_rank(place.rank);
      communicator.set_size(place.size);
      own.communicators.push_back(&communicator);
    }
  }

  std::vector<int> TakeRanks() {
    std::vector<int> ranks;
    for (const NumberedRank& each : NumberRanks(std::exchange(evidence_, {}))) ranks.push_back(each.rank);
    return ranks;
  }

 private:
  std::deque<pb::Communicator> communicators_;
  std::vector<RankEvidence> evidence_;
};

TEST_F(RankNumbersTest, TheLaunchersRanksHoldWhereACommunicatorHasAnotherOrder) {
  Add(0, {{1, 1, 2}});
  Add(1, {{1, 0, 2}});
  EXPECT_THAT(TakeRanks(), ElementsAre(0, 1));
}

TEST_F(RankNumbersTest, TwoJobsUnderOneNameKeepTheirRanks) {
  for (int i = 0; i < 4; ++i) Add(i % 2, {{1U + i / 2, i % 2, 2}});
  EXPECT_THAT(TakeRanks(), ElementsAre(0, 1, 0, 1));
}

TEST_F(RankNumbersTest, GpusThatShareNoCommunicatorFollowTheirProcesses) {
  for (const int process : {1, 0}) {
    for (const int gpu : {0, 1}) Add(process, {{1U + gpu, process, 2}}, gpu, 2);
  }
  EXPECT_THAT(TakeRanks(), ElementsAre(2, 3, 0, 1));
}

TEST_F(RankNumbersTest, WorkersAndGpusOfAnyNumberOfTasksGetTheirRanksInTheWorld) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    const int tasks = 1 + random() % 4, each = 1 + random() % 4;
    const bool threads = random() % 2 == 0;
    std::vector<int> ranks(size_t{1} * tasks * each);
    std::iota(ranks.begin(), ranks.end(), 0);
    std::ranges::shuffle(ranks, random);
    for (const int rank : ranks) {
      const int task = rank / each, local = rank % each;
      Add(task, {{2U + task, local, each}, {1, rank, tasks * each}}, threads ? local : 0, threads ? each : 1);
    }
    EXPECT_EQ(TakeRanks(), ranks) << "round " << round;
  }
}

}  // namespace
}  // namespace ndtrace
