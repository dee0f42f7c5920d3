#include "daemon/store/wild_times.h"

#include "base/clock.h"
#include "daemon/store/capture.h"
#include "daemon/store/process_reader.h"
#include "daemon/store/spool.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

constexpr int64_t kBeginNs = 5000 * kSecond;
constexpr size_t kKernels = 100;

// One every 100 ms, in turn on two streams.
std::vector<Activity> SteadyKernels() {
  std::vector<Activity> kernels;
  for (uint32_t i = 0; i < kKernels; ++i) {
    kernels.push_back({.start = kBeginNs + i * 100 * kMillisecond,
                       .duration = kMillisecond,
                       .kind = pb::ACTIVITY_KERNEL,
                       .stream = i % 2,
                       .correlation = i + 1});
  }
  return kernels;
}

// The correlation ids that a reader leaves out of an agent's recording of 20 s.
std::vector<uint32_t> LeftOut(const std::vector<Activity>& kernels) {
  const TempFolder folder;
  pb::Records records;
  pb::Meta& meta = *records.mutable_meta();
  meta.mutable_process()->set_instance(9);
  meta.mutable_process()->set_cupti_version(130000);
  meta.set_begin_ns(kBeginNs);
  meta.set_end_ns(kBeginNs + 20 * kSecond);
  EncodeRows(kernels, *records.mutable_device()->mutable_activities());
  Definitions definitions;
  EXPECT_EQ(definitions.Merge(meta), absl::OkStatus());
  EXPECT_EQ(Spool(folder.path(), definitions, {}).Append(records, kBeginNs), absl::OkStatus());
  ProcessReader reader = ProcessReader::Open(ListProcesses(folder.path()).value().at(0).segments).value();
  std::vector<uint32_t> left_out;
  for (const Activity& kernel : kernels) left_out.push_back(kernel.correlation);
  reader.ReadWork([&](std::span<const Work> chunk) {
    for (const Work& work : chunk) std::erase(left_out, work.correlation());
  });
  EXPECT_EQ(reader.wild_activities(), left_out.size());
  EXPECT_EQ(reader.stored()[pb::RECORD_ACTIVITY], kernels.size() - left_out.size());
  return left_out;
}

TEST(WildTimes, OneOutsideTheRecordingIsLeftOutWhereverItLies) {
  for (const uint32_t at : {size_t{0}, kKernels / 2, kKernels - 1}) {
    for (const auto& [start, duration] : {std::pair{int64_t{0}, kMillisecond},
                                          {kBeginNs - 3600 * kSecond, kMillisecond},
                                          {kMaxTime, kMillisecond},
                                          {kBeginNs + at * 100 * kMillisecond, kMaxDuration}}) {
      std::vector<Activity> kernels = SteadyKernels();
      kernels[at].start = start;
      kernels[at].duration = duration;
      EXPECT_THAT(LeftOut(kernels), ::testing::ElementsAre(at + 1)) << start << " + " << duration;
    }
  }
}

TEST(WildTimes, OneWithinTheRecordingIsToldByItsStream) {
  std::vector<Activity> kernels = SteadyKernels();
  kernels[20].duration = 3 * kSecond;
  kernels[50].start -= 3 * kSecond;
  kernels[52].start += 3 * kSecond;
  EXPECT_THAT(LeftOut(kernels), ::testing::ElementsAre(21, 51, 53));
}

TEST(WildTimes, ALongWaitIsNotWild) {
  std::vector<Activity> kernels = SteadyKernels();
  kernels[20].duration = 8 * kSecond;
  for (size_t i = 22; i < kKernels; i += 2) kernels[i].start += 8 * kSecond;
  EXPECT_THAT(LeftOut(kernels), ::testing::IsEmpty());
}

TEST(WildTimes, TheKernelsOfAGraphHaveNoOrder) {
  std::vector<Activity> kernels = SteadyKernels();
  for (Activity& kernel : kernels) kernel.correlation = 1;
  kernels[20].duration = 3 * kSecond;
  EXPECT_THAT(RemoveOutOfStreamOrder(kernels), ::testing::IsEmpty());
}

}  // namespace
}  // namespace ndtrace
