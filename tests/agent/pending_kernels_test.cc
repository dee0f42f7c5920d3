#include "agent/cupti/pending_kernels.h"

#include <memory>
#include <random>

#include "gtest/gtest.h"

namespace ndtrace::cupti {
namespace {

// Ids go round the table several times, and past 2^32.
TEST(PendingKernelsTest, CountsEveryKernelWithoutARecordHoweverLongTheRecording) {
  const auto pending = std::make_unique<PendingKernels>();
  for (const bool launches_come_first : {true, false}) {
    std::mt19937 random(5);
    pending->Reset(launches_come_first);
    uint64_t lost = 0;
    uint32_t id = -PendingKernels::kIds;
    for (uint32_t step = 0; step < 3 * PendingKernels::kIds / 64; ++step, id += 64) {
      const uint32_t correlation = id + random() % 2;
      const bool is_kernel = random() % 4 != 0, delivered = random() % 3 != 0;
      const bool early = !launches_come_first && random() % 2 == 0;
      if (!early) pending->Launched(correlation, is_kernel);
      if (delivered) pending->Delivered(correlation);
      if (!launches_come_first) pending->Launched(correlation, is_kernel);
      lost += is_kernel && !delivered;
    }
    EXPECT_EQ(pending->Count(), lost);
  }
}

}  // namespace
}  // namespace ndtrace::cupti
