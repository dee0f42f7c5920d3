#include "agent/core/environment.h"

#include <unistd.h>

#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace ndtrace {
namespace {

pb::Process DescribeUnder(std::vector<const char*> variables) {
  variables.push_back(nullptr);
  char** const original = std::exchange(environ, const_cast<char**>(variables.data()));
  pb::Process process = DescribeProcess();
  environ = original;
  return process;
}

TEST(EnvironmentTest, TheJobsNameComesFromTheBestSource) {
  EXPECT_EQ(DescribeUnder({"SLURM_JOB_ID=7", "NDTRACE_JOB=mine"}).job(), "mine");
  EXPECT_EQ(DescribeUnder({"NDTRACE_JOB=", "TORCHELASTIC_RUN_ID=abc", "SLURM_JOB_ID=7"}).job(), "7");
  EXPECT_EQ(DescribeUnder({"TORCHELASTIC_RUN_ID=Abc", "MASTER_ADDR=node"}).job(), "Abc");
  EXPECT_EQ(DescribeUnder({"TORCHELASTIC_RUN_ID=None", "MASTER_ADDR=node", "MASTER_PORT=29500"}).job(), "node:29500");
  EXPECT_NE(DescribeUnder({"NDTRACE_JOBS=other"}).job().find("-" + std::to_string(getpgrp())), std::string::npos);
}

TEST(EnvironmentTest, TheRankComesFromTheInnermostLauncher) {
  const auto rank = [](std::vector<const char*> variables) {
    const pb::Process process = DescribeUnder(std::move(variables));
    return std::pair<int, int>(process.has_rank() ? process.rank() : -1, process.world_size());
  };
  EXPECT_EQ(rank({"SLURM_PROCID=1", "SLURM_STEP_NUM_TASKS=2", "RANK=9", "WORLD_SIZE=16"}), std::pair(9, 16));
  EXPECT_EQ(rank({"OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE=4"}), std::pair(0, 4));
  EXPECT_EQ(rank({"SLURM_PROCID=1", "SLURM_STEP_NUM_TASKS=2"}), std::pair(1, 2));
  EXPECT_EQ(rank({"SLURM_PROCID=0"}), std::pair(-1, 0)) << "a batch script is no rank";
  EXPECT_EQ(rank({"SLURM_PROCID=1", "SLURM_STEP_NUM_TASKS=2", "RAY_RAYLET_PID=9"}), std::pair(-1, 0));
  EXPECT_EQ(rank({"PMI_RANK=1", "PMI_SIZE=2", "RAY_RAYLET_PID=9"}), std::pair(-1, 0));
  EXPECT_EQ(rank({"RANK=3", "WORLD_SIZE=4", "RAY_RAYLET_PID=9"}), std::pair(3, 4));
  EXPECT_EQ(rank({"RANK=5", "WORLD_SIZE=2"}), std::pair(5, 0));
  for (const char* bad : {"RANK=-1", "RANK=", "RANK=one", "RANK=131072", "RANK=99999999999"}) {
    EXPECT_EQ(rank({bad, "WORLD_SIZE=2"}), std::pair(-1, 0)) << bad;
  }
}

TEST(EnvironmentTest, RestartsAddUpAndEachProcessIsANewInstance) {
  EXPECT_EQ(DescribeUnder({"TORCHELASTIC_RESTART_COUNT=2", "SLURM_RESTART_COUNT=1"}).attempt(), 3);
  EXPECT_NE(DescribeUnder({}).instance(), DescribeUnder({}).instance());
}

TEST(EnvironmentTest, OnlyAllowedVariablesAreKept) {
  const pb::Process process = DescribeUnder(
      {"HOME=/home/a", "NCCL_ALGO=a=b", "NCCL_AUTH_TOKEN=x", "NCCL_API_KEY=x", "NCCL_BROKEN", "LOCAL_RANK=1"});
  std::string kept;
  for (const pb::Setting& setting : process.settings()) kept += setting.name() + ":" + setting.value() + " ";
  EXPECT_EQ(kept, "NCCL_ALGO:a=b LOCAL_RANK:1 ");
}

}  // namespace
}  // namespace ndtrace
