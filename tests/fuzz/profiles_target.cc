// The importers of binary profiles. An input is one file, or SQL that makes an export of Nsight Systems, a line at a
// time.

#include <sqlite3.h>

#include <fstream>
#include <sstream>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "daemon/digest/digest_file.h"
#include "daemon/import/import.h"
#include "tests/fuzz/captures.h"
#include "tests/fuzz/wire.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace ndtrace::fuzz {
namespace {
namespace profiles {

constexpr char kScriptStart[] = "PRAGMA page_size=512;\n";

void RunScript(std::string_view script, const fs::path& path) {
  sqlite3* database = nullptr;
  Require(sqlite3_open(path.c_str(), &database) == SQLITE_OK, "cannot make a database");
  sqlite3_limit(database, SQLITE_LIMIT_ATTACHED, 0);
  sqlite3_exec(database, "PRAGMA page_size=512; PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; BEGIN", nullptr,
               nullptr, nullptr);
  for (const absl::string_view line : absl::StrSplit(absl::string_view(script.data(), script.size()), '\n')) {
    sqlite3_exec(database, std::string(line).c_str(), nullptr, nullptr, nullptr);
  }
  sqlite3_exec(database, "COMMIT", nullptr, nullptr, nullptr);
  sqlite3_close(database);
}

void Run(std::string_view input, Depth depth, const fs::path& folder) {
  fs::create_directory(folder);
  const fs::path file = folder / "node0.xplane.pb", capture = folder / "capture";
  if (input.starts_with(kScriptStart)) {
    NoteOutcome("script");
    RunScript(input, file);
  } else {
    NoteOutcome(input.starts_with("SQLite") ? "database" : "profile");
    std::ofstream(file) << input;
  }
  if (depth == kDecode) return NoteOutcome(ReadTraceFile(file, RegisteredImporters()).status());
  const absl::StatusOr<ImportSummary> summary = ImportTraces(
      {&file, 1}, capture, [](size_t, size_t) {}, WriteDigests);
  NoteOutcome(summary.status());
  Require(summary.ok() == fs::exists(capture), "a failed import has left files behind");
  if (!summary.ok()) return;
  for (const std::string& note : summary->notes) NoteOutcome(note);

  const absl::StatusOr<Timeline> timeline = Timeline::Open(capture, {});
  RequireOk(timeline.status());
  uint64_t missing = 0;
  for (const ImportSummary::Rank& rank : summary->ranks) missing += rank.kernels;
  for (const Rank& rank : timeline->ranks) missing -= rank.head().kernels();
  Require(missing == 0, "the report lacks kernels that were imported");
  if (depth == kReport) CheckOutputs(*timeline, Extra::kNothing, folder);
}

// Two processes, each with a kernel, a copy, an all-reduce and a group with a send or a receive in each step.
std::string NsysScript() {
  std::string script = kScriptStart;
  script += R"(CREATE TABLE StringIds(id INTEGER PRIMARY KEY,value);
INSERT INTO StringIds VALUES(1,'gemm'),(2,'ncclDevKernel_AllReduce'),(3,'cuLaunchKernel'),(4,'pt_autograd_0'),(5,'ncclAllReduce');
CREATE TABLE TARGET_INFO_SESSION_START_TIME AS SELECT 1700000000000000000 utcEpochNs;
CREATE TABLE META_DATA_CAPTURE AS SELECT 'PROCESS_0:ENVIRONMENT_VARIABLE' name,'RANK="1"' value;
CREATE TABLE ThreadNames AS SELECT 16777217 globalTid,4 nameId;
CREATE TABLE NVTX_PAYLOAD_SCHEMA_ENTRIES(domainId,schemaId,name,offset);
INSERT INTO NVTX_PAYLOAD_SCHEMA_ENTRIES VALUES(1,7,'NCCL communicator ID',NULL),(1,7,'Message size [bytes]',8);
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL(globalPid,deviceId,start,end,streamId,correlationId,demangledName,graphNodeId);
CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY(globalPid,deviceId,start,end,streamId,correlationId,bytes,copyKind);
CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME(globalTid,start,correlationId,nameId);
CREATE TABLE NVTX_EVENTS(globalTid,eventType,start,end,text,textId,domainId,binaryData,jsonText);
)";
  const uint64_t payload[] = {1, 7, 16, 32, 9, 4096};
  const std::string blob = absl::BytesToHexString({reinterpret_cast<const char*>(payload), sizeof payload});
  for (int rank = 0; rank < 2; ++rank) {
    const int process = (rank + 1) << 24;
    const auto range = [&](int begin, int end, const std::string& rest) {
      absl::SubstituteAndAppend(&script, "INSERT INTO NVTX_EVENTS VALUES($0,59,$1,$2,$3);\n", process + 1, begin, end,
                                rest);
    };
    const auto nccl = [&](const char* name, int time, const std::string& fields) {
      range(time, time + 4, absl::Substitute(R"('$0',NULL,1,NULL,'{"NCCL communicator ID":9,$1}')", name, fields));
    };
    const auto kernel = [&](int time, int name) {
      absl::SubstituteAndAppend(&script, "INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES($0,0,$1,$2,7,$3,$4,0);\n",
                                process, time + 9, time + 50, time, name);
      absl::SubstituteAndAppend(&script, "INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES($0,$1,$1,3);\n", process + 1,
                                time);
    };
    nccl("ncclCommInitRank", 10, absl::StrCat(R"("No. of ranks":2,"CUDA device":0,"Rank":)", rank));
    for (const int time : {1000, 2000}) {
      range(time, time + 900, "'step',NULL,0,NULL,NULL");
      kernel(time + 10, 1);
      absl::SubstituteAndAppend(&script, "INSERT INTO CUPTI_ACTIVITY_KIND_MEMCPY VALUES($0,0,$1,$1,8,0,64,1);\n",
                                process, time);
      range(time + 98, time + 102, absl::StrCat("NULL,5,1,x'", blob, "',NULL"));
      kernel(time + 100, 2);
      nccl("ncclGroupStart", time + 180, R"("":0)");
      nccl(rank == 0 ? "ncclSend" : "ncclRecv", time + 190,
           absl::StrCat(R"("Message size [bytes]":64,"Peer rank":)", 1 - rank));
      nccl("ncclGroupEnd", time + 198, R"("":0)");
      kernel(time + 200, 2);
    }
  }
  return script;
}

Field Number(uint32_t number, uint64_t value) { return Field::Number(number, value); }
Field Text(uint32_t number, const std::string& text) { return Field::Bytes(number, text); }
Field Message(uint32_t number, const Fields& fields) { return Field::Bytes(number, JoinFields(fields)); }
Field List(uint32_t number, const std::vector<uint64_t>& values) { return Field::Bytes(number, JoinColumn(values)); }

// Names get the ids from 1, in the map of that number.
void AddNames(uint32_t number, const std::vector<std::string>& names, Fields& plane) {
  for (size_t i = 0; i < names.size(); ++i)
    plane.push_back(Message(number, {Number(1, i + 1), Message(2, {Text(2, names[i])})}));
}

Field Plane(const std::string& name, Fields fields) {
  fields.insert(fields.begin(), Text(2, name));
  AddNames(5, {"correlation_id", "kernel_details", "hlo_op", "step_num", "Hlo Proto", "global_device_id", "grid:2,1,1"},
           fields);
  return Message(1, fields);
}

// Two GPUs that run one collective in each form of replica groups.
std::string XplaneSeed() {
  const Field axis = Message(1, {Number(2, 2)});
  const std::vector<std::pair<std::string, Field>> collectives = {
      {"all-reduce-start", Message(87, {Message(1, {List(1, {0, 1})})})},
      {"all-gather", Message(92, {Number(1, 1), Number(2, 2), List(3, {2, 1}), List(4, {1, 0})})},
      {"reduce-scatter", Message(93, {Message(1, {axis}), Message(2, {Message(2, {Number(1, 1), Number(2, 2)})})})},
      {"collective-permute", Message(52, {Number(1, 0), Number(2, 1)})}};
  Fields computation = {Message(2, {Message(3, {Number(2, 11), List(3, {64, 64})}), Number(35, 1)})};
  for (const auto& [opcode, groups] : collectives) {
    computation.push_back(Message(
        2, {Text(1, opcode), Text(2, opcode), List(36, {1}), Number(26, 1), Number(71, 1), Number(35, 2), groups}));
  }
  const Field assignment =
      Message(15, {Number(1, 1), Number(2, 2), Message(3, {List(1, {0})}), Message(3, {List(1, {1})})});
  const Field hlo = Message(5, {Number(1, 5), Message(6, {Message(1, {Message(3, computation), assignment})})});
  Fields space = {Plane("/host:metadata", {Message(4, {Message(2, {Text(2, "step(0)"), hlo})})})};

  const auto stat = [](uint64_t id, const Field& value) { return Message(4, {Number(1, id), value}); };
  const auto event = [](uint64_t name, uint64_t time_ns, uint64_t duration_ns, Fields fields) {
    fields.insert(fields.end(), {Number(1, name), Number(2, 1000 * time_ns), Number(3, 1000 * duration_ns)});
    return Message(4, fields);
  };
  Fields thread = {Number(1, 5), event(1, 1, 999, {stat(4, Number(4, 0))})};
  for (uint64_t gpu = 0; gpu < 2; ++gpu) {
    thread.push_back(event(1, 2, 1, {stat(6, Number(4, gpu))}));
    Fields stream = {Number(1, 7), Text(2, "Stream #7")};
    for (uint64_t i = 0; i <= collectives.size(); ++i) {
      const Field correlation = stat(1, Number(3, 1 + 2 * i + gpu));
      const Field instruction = stat(3, Text(5, i == 0 ? "fusion" : collectives[i - 1].first));
      thread.push_back(event(1, 10 + i, 1, {correlation}));
      stream.push_back(event(i == 0 ? 1 : 2, 100 * (i + 1), 50, {correlation, stat(2, Number(7, 7)), instruction}));
    }
    Fields plane = {Message(3, stream)};
    AddNames(4, {"gemm", "ncclDevKernel_AllReduce"}, plane);
    space.push_back(Plane(absl::StrCat("/device:GPU:", gpu), plane));
  }
  space.insert(space.end(), {Plane("/host:CPU", {Message(3, thread)}), Text(4, "node0")});
  return JoinFields(space);
}

std::vector<std::string> Seeds(const fs::path& folder) {
  fs::create_directory(folder);
  RunScript(NsysScript(), folder / "export");
  std::ostringstream database;
  database << std::ifstream(folder / "export").rdbuf();
  return {NsysScript(), database.str(), XplaneSeed()};
}

void Mutate(std::string& input, Random& random) {
  constexpr size_t kStart = sizeof kScriptStart - 1, kPiece = 64;
  if (input.starts_with(kScriptStart)) {
    std::string script = input.substr(kStart);
    MutateJson(script, random);
    input = kScriptStart + script;
  } else if (input.starts_with("SQLite") || (!input.empty() && random() % 16 == 0)) {
    // In place, since pages must stay where they are.
    const size_t at = random() % input.size(), size = std::min(kPiece, input.size() - at);
    LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(input.data() + at), size, size);
    if (random() % 64 == 0) input.resize(at);
  } else {
    MutateMessage(input, random);
  }
}

// A script's tables, with a run of up to a dozen of its events.
void KeepSomeRows(std::string& input, Random& random) {
  if (!input.starts_with(kScriptStart)) return;
  const std::vector<std::string> lines = absl::StrSplit(input, '\n', absl::SkipEmpty());
  const size_t first = random() % lines.size(), end = first + 1 + random() % 12;
  input.clear();
  for (size_t i = 0; i < lines.size(); ++i) {
    const bool is_event = lines[i].starts_with("INSERT INTO CUPTI") || lines[i].starts_with("INSERT INTO NVTX_EVENTS");
    if (!is_event || (i >= first && i < end)) input += lines[i] + '\n';
  }
}

}  // namespace profiles
}  // namespace

const Target kProfilesTarget = {"profiles", profiles::Run, profiles::Seeds, profiles::Mutate, profiles::KeepSomeRows};

}  // namespace ndtrace::fuzz
