#include <gmock/gmock.h>

#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "daemon/import/importer.h"
#include "daemon/import/numbering.h"
#include "daemon/import/peers.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr char kAllReduceKernel[] = "ncclDevKernel_AllReduce_Sum_f32_RING_LL";
constexpr char kSendRecvKernel[] = "ncclDevKernel_SendRecv";

absl::StatusOr<Trace> ParseTrace(std::string_view json, std::string_view file_name) {
  const auto read = [&](char* buffer, size_t size) {
    const size_t count = json.copy(buffer, size);
    json.remove_prefix(count);
    return count;
  };
  return ReadTrace({file_name, json, read}, RegisteredImporters());
}

// One rank's trace, in a job of 4 ranks with the group "g" of ranks 1 and 3. Times are in microseconds.
class KinetoText {
 public:
  explicit KinetoText(int rank) : rank_(rank) {}

  void Event(const std::string& category, const std::string& name, int64_t time, int64_t duration,
             const std::string& args = "") {
    events_.push_back(absl::StrCat(R"({"ph": "X", "cat": ")", category, R"(", "name": ")", name,
                                   R"(", "pid": 10, "tid": )", thread, R"(, "ts": )", time, R"(, "dur": )", duration,
                                   R"(, "args": {)", args, "}}"));
  }
  void Kernel(const std::string& name, int64_t time, int64_t duration = 5, const std::string& args = "") {
    const std::string id = absl::StrCat(R"("correlation": )", ++correlation_);
    Event("cuda_runtime", "cudaLaunchKernel", time, 1, id);
    Event("kernel", name, time + 1, duration, id + args);
  }
  static std::string Description(const std::string& name, int in, int out, const std::string& more = "") {
    return absl::StrCat(R"("Collective name": ")", name, R"(", "Process Group Name": "g", "dtype": "BFloat16", )",
                        R"("In msg nelems": )", in, R"(, "Out msg nelems": )", out, more);
  }
  void Call(const std::string& name, int64_t time, int in = 8, int out = 8, const std::string& more = "") {
    Event("cpu_op", "record_param_comms", time, 4, Description(name, in, out, more));
  }
  void Collective(const std::string& name, int64_t time, int in = 8, int out = 8, const std::string& more = "") {
    Call(name, time, in, out, more);
    Kernel(kAllReduceKernel, time + 2);
  }

  std::string Json() const {
    return absl::StrCat(R"({"distributedInfo": {"rank": )", rank_, R"(, "world_size": 4, "pg_config": [)",
                        R"({"pg_name": "g", "pg_desc": "mesh_dp", "ranks": [1, 3]}]}, "traceEvents": [)",
                        absl::StrJoin(events_, ","), R"(], "baseTimeNanoseconds": 1700000000000000001})");
  }
  RankTrace Parse() const {
    RankTrace rank = ParseTrace(Json(), "trace.json").value().ranks.at(0);
    ResolvePeers(std::array<RankCalls*, 1>{&rank});
    rank.process.set_instance(rank_ + 1);
    return rank;
  }

  int thread = 10;

 private:
  const int rank_;
  int correlation_ = 0;
  std::vector<std::string> events_;
};

// "function bytes peer correlation" for each call.
std::vector<std::string> CallsOf(const RankTrace& rank) {
  std::vector<std::string> calls;
  for (const CommunicationCall& call : rank.calls) {
    const Operation& op = call.operation;
    calls.push_back(absl::StrCat(std::string(kFunctions[op.function]), " ", op.bytes, " ", op.peer, " ", op.correlation,
                                 call.barrier == CommunicationCall::kYes ? " barrier" : ""));
  }
  return calls;
}

std::string Number(RankTrace& a, RankTrace& b) {
  return absl::StrJoin(NumberCalls(std::array<RankCalls*, 2>{&a, &b}), "\n");
}

TEST(Kineto, AddsABaseTimeThatFollowsTheEvents) {
  KinetoText text(1);
  text.Event("user_annotation", "ProfilerStep#3", 90, 50);
  text.Event("user_annotation", "nccl:all_reduce", 91, 2);
  text.Kernel("gemm", 100, 7, R"(, "grid": [2, 3, 4], "stream": 9)");
  text.Event("gpu_memcpy", "Memcpy HtoD", 120, 1, R"("bytes": 64)");
  text.Event("kernel", "broken", 130, -4);
  const RankTrace rank = text.Parse();
  ASSERT_EQ(rank.activities.size(), 2);
  EXPECT_EQ(rank.activities[0].start, 1700000000000101001);
  EXPECT_EQ(rank.activities[0].size, 24);
  EXPECT_EQ(rank.activities[1].size, 64);
  EXPECT_EQ(rank.launches.at(0).time_ns, 1700000000000100001);
  EXPECT_EQ(rank.lost_activities, 1);
  EXPECT_THAT(rank.range_names.names(), ElementsAre("", "ProfilerStep#3"));
  EXPECT_EQ(rank.communicators.at(0).name(), "mesh_dp");
}

TEST(Kineto, GivesEachKernelItsCalls) {
  KinetoText text(1);
  text.Collective("_allgather_base", 10, 8, 16);
  text.Call("wait", 15);
  text.Collective("_reduce_scatter_base", 20, 16, 8);
  text.Collective("broadcast", 30, 8, 8, R"(, "Rank": 1)");
  text.Collective("all_to_allv", 40);
  text.Call("send", 50, 8, 8, R"(, "Dst Rank": 3)");
  text.Event("user_annotation", "nccl:coalesced", 55, 3);  // Its kernel is missing.
  text.Call("send", 60, 8, 8, R"(, "Dst Rank": 3)");
  text.Call("recv", 65, 4, 4, R"(, "Src Rank": 3)");
  text.Event("user_annotation", "nccl:coalesced", 70, 5);
  text.Kernel(kSendRecvKernel, 72);
  text.Kernel(kAllReduceKernel, 80, 5, ", " + KinetoText::Description("allreduce", 3, 3));
  EXPECT_THAT(CallsOf(text.Parse()),
              ElementsAre("AllGather 16 -1 1", "ReduceScatter 16 -1 2", "Broadcast 16 1 3", "AlltoAll 16 -1 4",
                          "Send 16 1 0", "Send 16 1 5", "Recv 8 1 5", "AllReduce 6 -1 6"));
}

TEST(Kineto, TellsBarriersFromScalars) {
  KinetoText text(1);
  text.Collective("barrier", 10, 0, 0);
  text.Collective("allreduce", 20, 1, 1);
  text.Event("cpu_op", "record_param_comms", 29, 8, KinetoText::Description("barrier", 0, 0));
  text.Collective("allreduce", 30, 1, 1);
  text.Kernel(kAllReduceKernel, 40, 5, ", " + KinetoText::Description("allreduce", 1, 1));
  const RankTrace rank = text.Parse();
  EXPECT_THAT(CallsOf(rank), ElementsAre("AllReduce 1 -1 1 barrier", "AllReduce 2 -1 2", "AllReduce 1 -1 3 barrier",
                                         "AllReduce 2 -1 4"));
  EXPECT_EQ(rank.calls[1].barrier, CommunicationCall::kNo);
  EXPECT_EQ(rank.calls[3].barrier, CommunicationCall::kUndecided);
}

TEST(Kineto, GivesNoOperationToKernelsThatShareALaunch) {
  KinetoText text(1);
  text.Kernel(kAllReduceKernel, 10);
  text.Event("kernel", "ncclDevKernel_AllGather_RING_LL", 20, 5, R"("correlation": 1)");
  text.Kernel(kAllReduceKernel, 30);
  EXPECT_THAT(CallsOf(text.Parse()), ElementsAre("AllReduce 0 -1 2"));
}

TEST(Kineto, FindsAnUnnamedAutogradThread) {
  KinetoText text(1);
  text.Event("cpu_op", "autograd::engine::evaluate_function: AddBackward0", 5, 1);
  text.thread = 11;
  text.Event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 9, 9);
  text.Collective("allreduce", 10);
  const RankTrace rank = text.Parse();
  ASSERT_EQ(rank.threads.size(), 1);
  EXPECT_EQ(rank.threads[0].id(), 11);
  EXPECT_EQ(rank.calls.at(0).operation.flags, pb::OPERATION_AUTOGRAD);
}

TEST(Kineto, ReadsTheOldestFormatAndTheFileName) {
  const std::string json = R"([{"ph": "X", "cat": "Runtime", "name": "cudaLaunchKernel", "pid": 77, "tid": "78",
    "ts": 5, "dur": 1, "args": {"correlation": 2}}, {"ph": "X", "cat": "Kernel", "name": "k", "pid": 0,
    "tid": "stream 7", "ts": 6, "dur": 1, "args": {"correlation": 2, "stream": 7}}])";
  EXPECT_EQ(ParseTrace(json, "trace_Rank-12.json").value().ranks.at(0).process.rank(), 12);
  const RankTrace rank = ParseTrace(json, "node_a_77.1694128201545.pt.trace.json").value().ranks.at(0);
  EXPECT_FALSE(rank.process.has_rank());
  EXPECT_EQ(rank.host, "node_a");
  EXPECT_EQ(rank.launches.at(0).thread, 78);
  EXPECT_TRUE(absl::IsResourceExhausted(ParseTrace(json, "rank131072.json").status()));
}

TEST(Kineto, ShortensAndCountsLongNames) {
  KinetoText text(1);
  text.Kernel(std::string(20'000, 'k'), 10);
  const Trace trace = ParseTrace(text.Json(), "").value();
  EXPECT_EQ(trace.ranks.at(0).names.names().at(1).size(), 16'384);
  EXPECT_THAT(trace.counted_notes, ElementsAre(testing::Pair(HasSubstr("shortened"), 1)));
}

TEST(Kineto, ADamagedTraceIsReadOrRefused) {
  KinetoText text(1);
  text.Collective("allreduce", 10, 1, 1, R"(, "Seq": 4, "Group size": 2)");
  text.Call("send", 20, 8, 8, R"(, "Dst Rank": 3)");
  text.Kernel(kSendRecvKernel, 30);
  std::mt19937 random(3);
  int read = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string json = text.Json();
    for (int i = 0; i < 2; ++i) json[random() % json.size()] = "{}[]\",:\\-09e \xff"[random() % 14];
    absl::StatusOr<Trace> trace = ParseTrace(json, "");
    if (!trace.ok()) continue;
    ++read;
    RankTrace& rank = trace->ranks.at(0);
    NumberCalls(std::array<RankCalls*, 1>{&rank});
    for (const CommunicationCall& call : rank.calls) {
      ASSERT_LT(call.operation.communicator - 1, rank.communicators.size()) << json;
    }
  }
  EXPECT_GT(read, 100);
}

TEST(Kineto, LeavesOutAndCountsAKernelWithAWildTime) {
  constexpr int64_t kFirst = 100'000'000, kHour = 3'600'000'000;
  for (const int at : {0, 20, 39}) {
    const int64_t time = kFirst + 100'000 * at;
    for (const auto& [start, duration] :
         {std::pair<int64_t, int64_t>{0, 5}, {-7, 5}, {time - 60'000'000, 5}, {time + kHour, 5}, {time, kHour}}) {
      KinetoText text(1);
      for (int i = 0; i < 40; ++i) {
        const std::string id = absl::StrCat(R"("correlation": )", i + 1);
        text.Call("allreduce", kFirst + 100'000 * i - 2);
        text.Event("cuda_runtime", "cudaLaunchKernel", kFirst + 100'000 * i, 1, id);
        text.Event("kernel", kAllReduceKernel, i == at ? start : kFirst + 100'000 * i, i == at ? duration : 5, id);
      }
      const RankTrace rank = text.Parse();
      SCOPED_TRACE(absl::StrCat("kernel ", at, ": ", start, " + ", duration));
      EXPECT_EQ(rank.lost_activities, 1);
      EXPECT_EQ(rank.activities.size(), 39);
      ASSERT_EQ(rank.calls.size(), 40);
      EXPECT_FALSE(rank.calls[at].has_kernel());
    }
  }
}

TEST(Kineto, KeepsWorkThatALongPauseSetsApart) {
  KinetoText text(1);
  text.Kernel("before_compiling", 10);
  for (int i = 0; i < 40; ++i) text.Kernel("gemm", 600'000'000 + 100 * i);
  EXPECT_EQ(text.Parse().lost_activities, 0);
}

// A chain of sends along `members`, of which only the `traced` have a trace. Gives the first one's peer, and the notes.
std::pair<int, std::string> ResolveChain(const std::vector<int>& members, const std::vector<int>& traced, bool global) {
  std::vector<GlobalRank> group;
  for (const int member : members) group.push_back(GlobalRank{member});
  std::vector<RankCalls> ranks(traced.size());
  std::vector<RankCalls*> pointers;
  for (const int place : traced) {
    RankCalls& rank = *pointers.emplace_back(&ranks[pointers.size()]);
    rank.process.set_rank(members[place]);
    const uint32_t id = AddCommunicator(rank, "g", "", group);
    for (const auto& [function, peer] : {std::pair{pb::FUNCTION_SEND, place + 1}, {pb::FUNCTION_RECV, place - 1}}) {
      if (peer < 0 || peer == members.size()) continue;
      rank.calls.push_back({.operation = {.communicator = id, .function = static_cast<uint8_t>(function), .peer = -1},
                            .stated_peer = global ? members[peer] : peer});
    }
  }
  const std::string notes = absl::StrJoin(ResolvePeers(pointers), "\n");
  return {ranks[0].calls[0].operation.peer, notes};
}

TEST(Peers, AreReadAsAllTracesTogetherShow) {
  for (const bool global : {true, false}) {
    EXPECT_THAT(ResolveChain({0, 4}, {0, 1}, global), testing::Pair(1, ""));
    EXPECT_THAT(ResolveChain({1, 2, 3, 4}, {0, 1, 2, 3}, global), testing::Pair(1, ""));
    // Every number is a member either way, and only the pairs tell.
    EXPECT_THAT(ResolveChain({0, 2, 1, 3}, {0, 1, 2, 3}, global), testing::Pair(1, ""));
    EXPECT_THAT(ResolveChain({0, 1, 2}, {0}, global), testing::Pair(1, ""));
  }
  EXPECT_THAT(ResolveChain({1, 2, 3, 4}, {0}, true), testing::Pair(1, HasSubstr("could be global ranks or")));
}

TEST(Numbering, UsesStatedNumbers) {
  KinetoText first(1);
  KinetoText second(3);
  for (const int number : {7, 9}) first.Collective("allreduce", number * 10, 8, 8, absl::StrCat(", \"Seq\": ", number));
  second.Collective("allreduce", 5000, 8, 8, R"(, "Seq": 9)");
  RankTrace a = first.Parse();
  RankTrace b = second.Parse();
  EXPECT_THAT(Number(a, b), IsEmpty());
  EXPECT_EQ(a.communicators[0].hash(), b.communicators[0].hash());
  EXPECT_EQ(b.calls[0].operation.sequence, a.calls[1].operation.sequence);
  EXPECT_EQ(b.calls[0].operation.flags, 0);
}

TEST(Numbering, LinesUpTracesThatBeginApart) {
  for (int seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    const int late = seed % 5;
    const int64_t offset = seed % 2 == 0 ? 0 : random() % 1'000'000;
    KinetoText first(1);
    KinetoText second(3);
    int64_t time = 0;
    for (int i = 0; i < 20; ++i) {
      time += 1000 + random() % 1000;
      if (i < 20 - seed % 3) {
        first.Collective("allreduce", time);
        first.Call("send", time + 100, 8, 8, R"(, "Dst Rank": 3)");
        first.Kernel(kSendRecvKernel, time + 110);
      }
      if (i < late) continue;
      second.Collective("allreduce", time + offset);
      second.Call("recv", time + offset + 100, 8, 8, R"(, "Src Rank": 1)");
      second.Kernel(kSendRecvKernel, time + offset + 110);
    }
    RankTrace a = first.Parse();
    RankTrace b = second.Parse();
    const std::string notes = Number(a, b);
    SCOPED_TRACE(seed);
    EXPECT_EQ(b.calls[0].operation.sequence, a.calls[2 * late].operation.sequence);
    EXPECT_EQ(b.calls[0].operation.flags, pb::OPERATION_LOCAL_SEQUENCE);
    if (offset == 0 || seed % 3 == 0) {
      EXPECT_EQ(b.calls[1].operation.sequence, a.calls[2 * late + 1].operation.sequence);
    } else {
      EXPECT_GT(b.calls[1].operation.sequence, a.calls.back().operation.sequence);
      EXPECT_THAT(notes, HasSubstr("not paired"));
    }
  }
}

TEST(Numbering, LinesUpAFewCallsByTheEndsOfTheTraces) {
  // In each of three steps: a broadcast, a send that ends before its receive starts, and an all-reduce.
  const auto steps_from = [](int rank, int first) {
    KinetoText text(rank);
    for (int64_t time = 1000 * (first + 1); time <= 3000; time += 1000) {
      text.Collective("broadcast", time, 8, 8, R"(, "Rank": 0)");
      const int64_t transfer = time + (rank == 1 ? 100 : 300);
      text.Call(rank == 1 ? "send" : "recv", transfer, 8, 8, rank == 1 ? R"(, "Dst Rank": 3)" : R"(, "Src Rank": 1)");
      text.Kernel(kSendRecvKernel, transfer + 10);
      text.Collective("allreduce", time + 500);
    }
    return text.Parse();
  };
  for (const auto& [first_of_a, first_of_b] : {std::pair{0, 1}, {2, 0}, {1, 2}}) {
    RankTrace a = steps_from(1, first_of_a), b = steps_from(3, first_of_b);
    EXPECT_THAT(Number(a, b), testing::Not(HasSubstr("not paired")));
    for (int back = 1; back <= 3; ++back) {
      EXPECT_EQ(a.calls.end()[-back].operation.sequence, b.calls.end()[-back].operation.sequence)
          << first_of_a << " and " << first_of_b << ", call " << back << " from the end";
    }
  }
}

TEST(Numbering, AssumesOneGroupOnlyWhereTheCollectivesAgree) {
  const auto ungrouped = [](int rank, int64_t second_at, int elements) {
    KinetoText text(rank);
    for (const int64_t time : {int64_t{100}, second_at}) {
      text.Event("user_annotation", "nccl:reduce_scatter", time, 4,
                 absl::StrCat(R"("Input Dims": [[)", elements, R"(, 2]], "Input type": ["long int"])"));
      text.Kernel("ncclKernel_ReduceScatter_RING_LL_Sum_int64_t", time + 1);
    }
    return text.Parse();
  };
  RankTrace a = ungrouped(0, 1000, 8);
  RankTrace b = ungrouped(2, 1002, 8);
  EXPECT_THAT(Number(a, b), HasSubstr("assumed"));
  EXPECT_THAT(b.communicators.at(0).members(), ElementsAre(0, 1, 2, 3));
  EXPECT_EQ(b.calls[0].operation.bytes, 32);
  for (RankTrace other : {ungrouped(2, 2000, 8), ungrouped(2, 1000, 4)}) {
    a = ungrouped(0, 1000, 8);
    EXPECT_THAT(Number(a, other), HasSubstr("not matched"));
    EXPECT_NE(a.communicators.at(0).hash(), other.communicators.at(0).hash());
  }
}

}  // namespace
}  // namespace ndtrace
