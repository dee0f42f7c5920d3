#include "daemon/store/membership.h"

#include "base/clock.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

struct RunPart {
  std::string name;
  int rank;
  int begin_s;
  int end_s;
  std::string launch;
  uint32_t restart_count = 0;
};

// Each part is of one rank of a job of three.
Capture CaptureOf(const std::vector<RunPart>& runs) {
  Capture capture;
  for (const RunPart& run : runs) {
    pb::Manifest& manifest = capture.parts.emplace_back(Part{.folder = run.name}).manifest;
    manifest.set_launch(run.launch);
    manifest.set_restart_count(run.restart_count);
    manifest.set_clock_id("node" + std::to_string(run.rank));
    manifest.set_begin_ns(run.begin_s * kSecond);
    manifest.set_saved_ns(run.end_s * kSecond);
    manifest.add_processes()->set_rank(run.rank);
    manifest.mutable_processes(0)->set_world_size(3);
  }
  return capture;
}

// The names of the parts that stay.
std::string KeptOf(const std::vector<RunPart>& runs) {
  Capture capture = CaptureOf(runs);
  KeepLatestRun(capture);
  std::string names;
  for (const Part& part : capture.parts) names += part.folder.string();
  EXPECT_EQ(capture.warnings.size(), names.size() < runs.size() ? 1 : 0);
  return names;
}

TEST(Membership, NodesWhoseWallClocksDifferAreOneRun) {
  EXPECT_EQ(KeptOf({{"a", 0, 0, 5}, {"b", 1, 60, 65}, {"c", 2, 120, 125}}), "abc");
}

TEST(Membership, AnEarlierRunDoesNotFillTheLatestOnesGap) {
  EXPECT_EQ(KeptOf({{"a", 0, 0, 5}, {"b", 1, 0, 5}, {"c", 2, 1, 5}, {"A", 0, 20, 25}, {"B", 1, 21, 25}}), "AB");
  EXPECT_EQ(KeptOf({{"c", 2, 0, 5}, {"A", 0, 1000, 1005}}), "A");
}

TEST(Membership, JobsAtTheSameTimeAreToldApartByTheirNames) {
  EXPECT_EQ(KeptOf({{"A", 0, 0, 9, "8"}, {"b", 1, 1, 9, "7"}, {"C", 2, 2, 9, "8"}}), "AC");
}

TEST(Membership, ARequeuedJobKeepsItsAttemptsAndANewJobDropsThem) {
  EXPECT_EQ(KeptOf({{"a", 0, 0, 5, "7", 0}, {"b", 0, 9000, 9005, "7", 1}}), "ab");
  EXPECT_EQ(KeptOf({{"a", 1, 0, 5, "", 1}, {"B", 0, 10, 15, "", 0}}), "B");
}

TEST(Membership, NodesThatRanTogetherAreOneAttemptWhateverTheirRestartCounts) {
  using ::testing::ElementsAre;
  EXPECT_EQ(KeptOf({{"a", 0, 0, 9, "", 2}, {"b", 1, 1, 9, "", 0}, {"c", 2, 2, 9, "", 1}}), "abc");
  // The first restart is counted on one node, and the second on the other.
  const Capture capture = CaptureOf({{"a", 0, 0, 5, "7", 0},
                                     {"b", 1, 0, 5, "7", 0},
                                     {"c", 0, 10, 15, "7", 1},
                                     {"d", 1, 11, 15, "7", 0},
                                     {"e", 0, 21, 25, "7", 1},
                                     {"f", 1, 20, 25, "7", 1}});
  EXPECT_THAT(AttemptsOfParts(capture.parts), ElementsAre(0, 0, 1, 1, 2, 2));
}

}  // namespace
}  // namespace ndtrace
