#include "daemon/timeline/mesh/mesh.h"

#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST(ParseMesh, ReadsAxesSlowestFirst) {
  ASSERT_OK_AND_ASSIGN(const Mesh mesh, ParseMesh("dp=3,pp=2,tp=4"));
  EXPECT_EQ(mesh.world_size, 24);
  EXPECT_EQ(mesh.ToString(), "dp=3,pp=2,tp=4");
  EXPECT_EQ(mesh.Coordinate(GlobalRank{22}, kDp), 2);
  EXPECT_EQ(mesh.Coordinate(GlobalRank{22}, kPp), 1);
  EXPECT_EQ(mesh.Coordinate(GlobalRank{22}, kTp), 2);
  EXPECT_EQ(mesh.Coordinate(GlobalRank{22}, kCp), 0);
}

TEST(ParseMesh, RefusesWhatIsNoMesh) {
  for (const char* text : {"", "pp", "pp=", "pp=0", "pp=-2", "pp=two", "xp=2", "pp=2,pp=2", "pp=2;dp=2", "pp=2=2",
                           "pp=99999999999", "pp=65536,dp=65536,tp=65536", "dp=4,ep=3"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(ParseMesh(text).status())) << text;
  }
  EXPECT_THAT(std::string(ParseMesh("xp=2").status().message()), HasSubstr("xp"));
}

TEST(SelectRanks, TakesListsAndCoordinates) {
  ASSERT_OK_AND_ASSIGN(const Mesh mesh, ParseMesh("pp=4,dp=2,tp=2"));
  const auto select = [&](const char* text) { return SelectRanks(text, mesh).value_or(std::vector{kNoRank}); };
  EXPECT_THAT(select("12,0-2,1"), ElementsAre(0, 1, 2, 12));
  EXPECT_THAT(select("pp=3"), ElementsAre(12, 13, 14, 15));
  EXPECT_THAT(select("pp=0-1,tp=0"), ElementsAre(0, 2, 4, 6));
  EXPECT_THAT(select("0-7,dp=1"), ElementsAre(2, 3, 6, 7));
}

TEST(SelectRanks, RefusesWhatNamesNoRank) {
  ASSERT_OK_AND_ASSIGN(Mesh mesh, ParseMesh("pp=4,dp=2,tp=2"));
  for (const char* text : {"", "a", "3-1", "-1", "1-", "16", "0-99999999999", "pp=4", "pp=", "xp=0", "0,pp=1"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(SelectRanks(text, mesh).status())) << text;
  }
  mesh.axes[kTp].known = false;
  EXPECT_THAT(std::string(SelectRanks("tp=0", mesh).status().message()), HasSubstr("--mesh"));
}

}  // namespace
}  // namespace ndtrace
