#include "base/system.h"

#include "base/clock.h"
#include "base/duration.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

TEST(System, AFolderIsLockedOnceAndALiveProcessHasAStartTime) {
  const TempFolder folder;
  ASSERT_OK_AND_ASSIGN(const Fd lock, LockFolder(folder.path() / "state", 0700));
  EXPECT_EQ(std::filesystem::status(folder.path() / "state").permissions(), std::filesystem::perms::owner_all);
  EXPECT_TRUE(absl::IsAlreadyExists(LockFolder(folder.path() / "state", 0700).status()));
  EXPECT_NE(ProcessStartTicks(getpid()), 0);
  EXPECT_EQ(ProcessStartTicks(0), 0);
}

TEST(Duration, NeedsAUnitAndABound) {
  EXPECT_EQ(*ParseDurationNs("1m30s"), 90 * kSecond);
  EXPECT_EQ(*ParseDurationNs("2 min"), 120 * kSecond);
  for (const char* text : {"", "30", "0", "-1s", "inf", "9999999999h"})
    EXPECT_FALSE(ParseDurationNs(text).ok()) << text;
}

}  // namespace
}  // namespace ndtrace
