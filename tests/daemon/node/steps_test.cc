#include <random>

#include "daemon/digest/step_counter.h"
#include "tests/daemon/node/scripted_node.h"

namespace ndtrace {
namespace {

Operation Collective(uint32_t communicator, uint64_t bytes) {
  return {.communicator = communicator, .function = pb::FUNCTION_ALL_REDUCE, .bytes = bytes};
}

// Tensor-parallel layers inside microbatches, and then the gradients.
std::vector<Operation> TrainingStep(int microbatches, int layers) {
  std::vector<Operation> step;
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    step.insert(step.end(), layers, Collective(1, 4096));
    step.push_back(Collective(2, 8192));
  }
  step.push_back(Collective(3, 1 << 20));
  return step;
}

TEST(StepCounterTest, CountsStepsAndNotTheirMicrobatchesOrLayers) {
  std::mt19937 random(1);
  for (int round = 0; round < 30; ++round) {
    const std::vector<Operation> step = TrainingStep(1 + random() % 8, 1 + random() % 8);
    const int steps = 20 + random() % 60;
    StepCounter counter(1024);
    for (uint32_t i = random() % 30; i > 0; --i) counter.Add(Collective(9, 4096 + i % 3));
    for (int number = 1; number <= steps; ++number) {
      for (Operation operation : step) {
        operation.time_ns = number * kSecond;
        counter.Add(operation);
      }
      if (number % 4 == 0) counter.Add(Collective(3, 4));
      if (number == 2) counter.Mark();
    }
    SCOPED_TRACE(round);
    EXPECT_EQ(counter.progress().period, step.size());
    EXPECT_NEAR(counter.progress().steps(), steps, 1);
    EXPECT_NEAR(counter.progress().repeated_at_mark, 2 * step.size(), step.size());
    EXPECT_EQ(counter.progress().step_ns, kSecond);
  }
}

TEST(StepCounterTest, CountsStepsInWhichSomeOperationsVary) {
  enum Variation : uint8_t { kAnySize, kFewSizes, kAmongBuckets, kAllLayers, kSometimesSmall, kVariations };
  for (int seed = 0; seed < 10 * kVariations; ++seed) {
    std::mt19937 random(seed);
    const int variation = seed % kVariations, steps = 150;
    const std::vector<Operation> usual = TrainingStep(1 + random() % 3, 1 + random() % 6);
    const size_t place = random() % usual.size();
    StepCounter counter(2048);
    for (int number = 1; number <= steps; ++number) {
      const uint64_t bytes = variation == kFewSizes         ? 10'000 << random() % 3
                             : variation == kSometimesSmall ? random() % 5000
                                                            : 10'000 + random() % 100'000;
      std::vector<Operation> step = usual;
      step.insert(step.begin() + place, Collective(variation == kAmongBuckets ? 1 : 4, bytes));
      for (Operation& operation : step) {
        if (variation == kAllLayers && operation.communicator == 1) operation.bytes = bytes;
        operation.time_ns = number * kSecond;
        counter.Add(operation);
      }
    }
    SCOPED_TRACE(seed);
    EXPECT_NEAR(counter.progress().steps(), steps, 0.1 * steps);
    EXPECT_NEAR(counter.progress().step_ns, kSecond, 0.1 * kSecond);
  }
}

TEST(StepCounterTest, AnEvaluationNowAndThenDoesNotMakeLayersSteps) {
  std::mt19937 random(1);
  StepCounter counter;
  const std::vector<Operation> step = TrainingStep(2, 6);
  for (int number = 1; number <= 200; ++number) {
    for (const Operation& operation : step) counter.Add(operation);
    for (uint32_t i = random() % 20 == 0 ? 30 + random() % 50 : 0; i > 0; --i) counter.Add(Collective(1, 4096));
  }
  EXPECT_EQ(counter.progress().period, step.size());
}

TEST(StepCounterTest, FindsNoStepsWhereNothingRepeats) {
  StepCounter counter(256);
  for (uint64_t i = 0; i < 2000; ++i) counter.Add(Collective(1, 4096 + i));
  EXPECT_EQ(counter.progress().period, 0);
  EXPECT_EQ(counter.progress().steps(), 0);
}

// The first agent makes a step a batch, and as many are found in its recording as it has recorded.
class StepWindowTest : public NodeTest {
 protected:
  void SetUp() override {
    options_.default_duration_ns = 20 * kSecond;
    options_.count_steps = [this](const std::filesystem::path& /*part*/) {
      const ScriptedAgent& agent = agents_.front();
      const uint64_t steps = finds_steps_ ? agent.produced : 0;
      return StepCount{agent.process.instance(), steps, static_cast<int64_t>(steps) * 100 * kMillisecond,
                       agent.step.size(), by_period_};
    };
    Restart();
  }

  pb::Manifest AwaitEnd() {
    for (int i = 0; i < 2000 && ListJobs(node_->jobs, kAlice).jobs(0).recording(); ++i) Pass(100 * kMillisecond);
    EXPECT_FALSE(ListJobs(node_->jobs, kAlice).jobs(0).recording());
    return PrepareFetch(node_->jobs, kAlice, {}).value().head.manifest();
  }

  bool finds_steps_ = true;
  bool by_period_ = false;
};

TEST_F(StepWindowTest, WithoutALedgerSkippedStepsAreRecordedEvenPastTheDefaultLimit) {
  const ScriptedAgent& agent = Join("train", 0);
  ASSERT_OK(Start(0, 300, 5).status());
  Pass(kSecond);
  Restart();
  ASSERT_OK(agents_.front().Connect(*node_));
  const pb::Manifest manifest = AwaitEnd();
  EXPECT_EQ(manifest.skip_steps(), 300);
  EXPECT_EQ(manifest.steps(), 5);
  EXPECT_GT(agent.produced, 305);
  EXPECT_LT(agent.produced, 320);
}

TEST_F(StepWindowTest, WithALedgerSkippedStepsGoUnrecorded) {
  ScriptedAgent& agent = Join("train", 0);
  agent.step = TrainingStep(4, 3);
  Pass(3 * kSecond);
  const uint64_t asked_after = agent.steps;
  ASSERT_OK_AND_ASSIGN(const pb::HostStart started, Start(0, 300, 5));
  EXPECT_EQ(started.answered(), 1);
  const pb::Manifest manifest = AwaitEnd();
  EXPECT_NEAR(agent.began_after_steps + manifest.skip_steps(), asked_after + 300, 2);
  EXPECT_GT(agent.produced, manifest.skip_steps() + 5);
  EXPECT_LT(agent.produced, 35);
  EXPECT_THAT(manifest.notes(), ::testing::Contains(::testing::HasSubstr("went unrecorded")));
}

TEST_F(StepWindowTest, AStepOfEqualPartsIsToldByItsKernels) {
  ScriptedAgent& agent = Join("train", 0);
  agent.step.assign(2, Collective(1, 4096));
  agent.step.push_back(Collective(1, 8192));
  agent.step.insert(agent.step.end(), {agent.step[0], agent.step[1], agent.step[2]});
  Pass(3 * kSecond);
  const uint64_t asked_after = agent.steps;
  ASSERT_OK(Start(0, 300, 5).status());
  const pb::Manifest manifest = AwaitEnd();
  EXPECT_LT(manifest.skip_steps(), 200);
  EXPECT_NEAR(agent.began_after_steps + manifest.skip_steps(), asked_after + 300, 2);
}

TEST_F(StepWindowTest, RecordingBeginsWhenTheLedgerFallsSilent) {
  ScriptedAgent& agent = Join("train", 0);
  agent.step = TrainingStep(2, 2);
  Pass(3 * kSecond);
  ASSERT_OK(Start(0, 1000, 5).status());
  Pass(12 * kSecond);
  EXPECT_EQ(agent.produced, 0);
  agent.step.clear();
  Pass(12 * kSecond);
  EXPECT_GT(agent.produced, 0);
}

TEST_F(StepWindowTest, ADurationFollowsTheSkippedSteps) {
  const ScriptedAgent& agent = Join("train", 0);
  ASSERT_OK(Start(3 * kSecond, 40).status());
  AwaitEnd();
  EXPECT_NEAR(agent.produced, 73, 4);
  EXPECT_TRUE(absl::IsInvalidArgument(Start(kSecond, 0, 5).status()));
}

TEST_F(StepWindowTest, MereRepetitionsAreNotTakenForStepsAtOnce) {
  by_period_ = true;
  const ScriptedAgent& agent = Join("train", 0);
  ASSERT_OK(Start(0, 0, 5).status());
  EXPECT_THAT(AwaitEnd().notes(), ::testing::IsEmpty());
  EXPECT_GE(agent.produced, 150);
}

TEST_F(StepWindowTest, SaysWhenNoStepsWereFound) {
  finds_steps_ = false;
  Join("train", 0);
  ASSERT_OK(Start(0, 0, 5).status());
  EXPECT_THAT(AwaitEnd().notes(), ::testing::Contains(::testing::HasSubstr("No steps could be found")));
}

}  // namespace
}  // namespace ndtrace
