// Simulated jobs get the samples that a Python job would have, and their findings must name the right place.

#include <nlohmann/json.hpp>
#include <random>

#include "daemon/output/render.h"
#include "daemon/store/block_file.h"
#include "tests/support/simulated.h"

namespace ndtrace {
namespace {

using ::testing::HasSubstr;

const StackFrame kMainFrame = {"<module>", "/home/me/train.py", 90};
const std::vector<StackFrame> kInLoader = {{"wait", "/usr/lib/python3.12/threading.py", 359},
                                           {"__next__", "/env/site-packages/torch/utils/data/dataloader.py", 701},
                                           {"train", "/home/me/train.py", 41},
                                           kMainFrame};
const std::vector<StackFrame> kInLogging = {{"log_metrics", "/home/me/train.py", 17}, kMainFrame};

// A host is in `paused` where it launches nothing for long although its GPU is idle, and else on some line of the
// model. The model is called from `trainer`, if there is one.
Report AnalyseWithStacks(Simulated& simulated, const std::vector<StackFrame>& paused, pb::StackKind kind,
                         const std::optional<StackFrame>& trainer = std::nullopt) {
  std::mt19937 random(simulated.job.config().seed);
  for (const Rank& rank : simulated.timeline.ranks) {
    const Digest digest = rank.digest.ReadRows().value();
    Stacks stacks;
    for (int64_t time_ns = rank.head().first_start_ns(); time_ns < rank.head().last_end_ns(); time_ns += kMillisecond) {
      const bool pauses = !paused.empty() && std::ranges::any_of(digest.spans, [&](const Span& span) {
        return span.idle_host_ns > kMillisecond && time_ns < span.start_ns &&
               time_ns >= span.start_ns - span.idle_host_ns;
      });
      const std::vector<StackFrame> model = {
          {"forward", "/home/me/model.py", static_cast<uint32_t>(1 + random() % 30)},
          trainer.value_or(StackFrame{"<module>", "/home/me/train.py", static_cast<uint32_t>(91 + random() % 3)})};
      stacks.rows.push_back({time_ns, kMillisecond, 1, stacks.table.Add(pauses ? paused : model),
                             static_cast<uint8_t>(pauses ? kind : pb::STACK_SAMPLE)});
    }
    pb::Ledger ledger;
    *ledger.mutable_stacks() = EncodeStacks(stacks.rows, stacks.table);
    const auto path = SegmentPath(rank.files.segments[0].parent_path(), rank.files.instance, rank.files.next_segment);
    EXPECT_EQ(BlockWriter::Create(path)->Append(pb::BLOCK_LEDGER, ledger), absl::OkStatus());
  }
  for (const Part& part : simulated.timeline.capture.parts) EXPECT_EQ(WriteDigests(part.folder), absl::OkStatus());
  simulated.timeline = Timeline::Open(simulated.folder->path(), {}).value();
  return Analyse(simulated.timeline).value();
}

Simulated SimulateFault(const sim::Fault& fault, uint64_t seed) {
  return Simulate({.layout = {.dp = 4}, .fault = fault, .seed = seed, .steps = 16}, {}, sim::Detail::kSegments).value();
}

TEST(StackCauses, ASlowLoaderIsNamedByTheUsersLineThatWaitsForIt) {
  for (const uint64_t seed : Seeds(1, 2)) {
    Simulated simulated = SimulateFault({sim::Fault::kSlowHost, 2, 0.25}, seed);
    const Report report = AnalyseWithStacks(simulated, kInLoader, pb::STACK_SAMPLE);
    const auto finding = nlohmann::json::parse(RenderJson(simulated.timeline, report, ""))["findings"][0];
    EXPECT_EQ(finding["cause"], "data_loading");
    EXPECT_EQ(finding["stack"][0], (nlohmann::json{{"function", "wait"}, {"file", kInLoader[0].file}, {"line", 359}}));
    EXPECT_THAT(finding["summary"].get<std::string>(), HasSubstr(", in train (/home/me/train.py:41)"));
    EXPECT_THAT(RenderText(simulated.timeline, report), HasSubstr(kInLoader[1].Describe()));
  }
}

TEST(StackCauses, TheUsersCallOfATrainerIsPassedOverSinceEveryRankIsAlwaysInIt) {
  Simulated simulated = SimulateFault({sim::Fault::kSlowHost, 2, 0.25}, 1);
  const std::vector<StackFrame> in_trainer = {kInLoader[0], kInLoader[1], kMainFrame};
  const Finding finding = AnalyseWithStacks(simulated, in_trainer, pb::STACK_SAMPLE, kMainFrame).findings.at(0);
  EXPECT_EQ(finding.stack, in_trainer);
  EXPECT_EQ(finding.code, kInLoader[1]);
}

TEST(StackCauses, PausesInTheUsersCodeHaveTheirLineAndNoCause) {
  Simulated simulated = SimulateFault({sim::Fault::kPauses, 1, 1, /*period=*/4}, 3);
  const Finding finding = AnalyseWithStacks(simulated, kInLogging, pb::STACK_SAMPLE).findings.at(0);
  EXPECT_EQ(finding.stack, kInLogging);
  EXPECT_EQ(finding.cause, "");
}

TEST(StackCauses, GarbageCollectionIsNamedAlsoInALoaderAndOnAnotherRankEachTime) {
  Simulated simulated = SimulateFault({sim::Fault::kPauses, -1, 1, /*period=*/2}, 4);
  const Finding finding = AnalyseWithStacks(simulated, kInLoader, pb::STACK_GARBAGE_COLLECTION).findings.at(0);
  EXPECT_EQ(finding.cause, "garbage_collection");
}

TEST(StackCauses, ADelayThatIsSpreadOverTheProgramNamesNoPlace) {
  Simulated simulated = SimulateFault({sim::Fault::kSlowHost, 2, 0.25}, 5);
  const Finding finding = AnalyseWithStacks(simulated, {}, pb::STACK_SAMPLE).findings.at(0);
  EXPECT_EQ(std::tuple(finding.kind, finding.stack.size(), finding.cause), std::tuple("slow_host", 0, ""));
}

TEST(StackCauses, ACaptureWithoutStacksSaysSo) {
  const Simulated simulated = SimulateFault({sim::Fault::kSlowHost, 2, 0.25}, 6);
  const std::string text = RenderText(simulated.timeline, Analyse(simulated.timeline).value());
  EXPECT_THAT(text, HasSubstr("no Python stacks of rank 2"));
}

}  // namespace
}  // namespace ndtrace
