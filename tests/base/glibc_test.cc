// What base/glibc defines. tests/e2e/install/test_rpm.py runs these under glibc 2.28 too.

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <thread>

#include "base/clock.h"
#include "gtest/gtest.h"

namespace ndtrace {
namespace {

TEST(GlibcTest, AWaitByTheMonotonicClockTimesOutAtItsDeadline) {
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
  const int64_t until_ns = MonotonicNs() + 50 * kMillisecond;
  const timespec until{.tv_sec = until_ns / kSecond, .tv_nsec = until_ns % kSecond};
  pthread_mutex_lock(&mutex);
  int wake_ups = 0;
  while (wake_ups < 10 && pthread_cond_clockwait(&condition, &mutex, CLOCK_MONOTONIC, &until) != ETIMEDOUT) ++wake_ups;
  pthread_mutex_unlock(&mutex);
  EXPECT_LT(wake_ups, 10);
  EXPECT_GE(MonotonicNs(), until_ns);
}

TEST(GlibcTest, ExceptionsAreCaught) { EXPECT_THROW((void)std::stoi("no number"), std::invalid_argument); }

TEST(GlibcTest, EachThreadHasItsOwnId) {
  std::thread([] { EXPECT_EQ(gettid(), syscall(SYS_gettid)); }).join();
  EXPECT_EQ(gettid(), getpid());
}

TEST(GlibcTest, RandomBytesFillTheWholeBuffer) {
  std::array<uint64_t, 1000> words{};
  arc4random_buf(words.data(), sizeof words);
  for (const uint64_t word : words) EXPECT_NE(word, 0);
}

}  // namespace
}  // namespace ndtrace
