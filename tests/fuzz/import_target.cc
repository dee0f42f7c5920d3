// The importers, through to the report. An input is the text of a job's traces, with a form feed between two files.

#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "daemon/digest/digest_file.h"
#include "daemon/import/import.h"
#include "tests/fuzz/captures.h"

namespace ndtrace::fuzz {
namespace {

// As far as the import gets without writing.
void DecodeTrace(std::string_view text) {
  std::string_view unread = text;
  const auto read = [&](char* buffer, size_t size) {
    const size_t count = unread.copy(buffer, size);
    unread.remove_prefix(count);
    return count;
  };
  absl::StatusOr<Trace> trace =
      ReadTrace({"worker0_7.1.pt.trace.json", text.substr(0, 4096), read}, RegisteredImporters());
  NoteOutcome(trace.status());
}

// One file, with a run of up to a dozen of its events.
void KeepSomeEvents(std::string& input, Random& random) {
  const std::vector<absl::string_view> files = absl::StrSplit(input, '\f');
  const std::vector<absl::string_view> lines = absl::StrSplit(files[random() % files.size()], '\n');
  const size_t first = random() % lines.size(), end = first + 1 + random() % 12;
  std::string kept;
  for (size_t i = 0; i < lines.size(); ++i) {
    if ((i >= first && i < end) || !absl::StartsWith(lines[i], R"({"ph")"))
      absl::StrAppend(&kept, lines[i], i + 1 < lines.size() ? "\n" : "");
  }
  input = kept;
}

void RunImport(std::string_view input, Depth depth, const fs::path& folder) {
  if (depth == kDecode) return DecodeTrace(input);
  fs::create_directory(folder);
  std::vector<fs::path> files;
  for (const absl::string_view text : absl::StrSplit(absl::string_view(input.data(), input.size()), '\f')) {
    files.push_back(folder / absl::StrCat("worker", files.size(), "_7.1.pt.trace.json"));
    std::ofstream(files.back()) << text;
  }
  const fs::path capture = folder / "capture";
  const absl::StatusOr<ImportSummary> summary = ImportTraces(
      files, capture, [](size_t, size_t) {}, WriteDigests);
  NoteOutcome(summary.status());
  Require(summary.ok() == fs::exists(capture), "a failed import has left files behind");
  if (!summary.ok()) return;

  const absl::StatusOr<Timeline> timeline = Timeline::Open(capture, {});
  RequireOk(timeline.status());
  uint64_t missing = 0;
  for (const ImportSummary::Rank& rank : summary->ranks) missing += rank.kernels;
  for (const Rank& rank : timeline->ranks) missing -= rank.head().kernels();
  Require(missing == 0, "the report lacks kernels that were imported");
  if (depth == kReport) CheckOutputs(*timeline, Extra::kNothing, folder);
}

// One event a line.
class TraceText {
 public:
  void Span(const char* category, const std::string& name, int thread, int time, int duration,
            const std::string& args) {
    absl::SubstituteAndAppend(&text_,
                              R"({"ph":"X","cat":"$0","name":"$1","pid":$2,"tid":$3,"ts":$4.5,"dur":$5,"args":{$6}},)",
                              category, name, pid, thread, time, duration, args);
    text_ += '\n';
  }
  void Thread(int thread, const std::string& name) {
    absl::StrAppend(&text_, R"({"ph":"M","name":"thread_name","tid":)", thread, R"(,"args":{"name":")", name,
                    "\"}},\n");
  }
  void Kernel(const std::string& name, int thread, int time, const std::string& args = R"("grid":[2,1,1])") {
    const std::string id = absl::StrCat(R"("correlation":)", time);
    Span("cuda_runtime", "cudaLaunchKernel", thread, time + 1, 1, id);
    Span("kernel", name, 7, time + 5, 40, absl::StrCat(id, R"(,"device":0,"stream":7,)", args));
  }
  std::string Array() const { return "[\n" + text_ + "]"; }

  int pid = 7;

 private:
  std::string text_;
};

// How a version of PyTorch, with or without CPU events, describes a call.
enum class Dialect : uint8_t { kParameters, kKernelArguments, kAnnotations };

void AddCall(Dialect dialect, const std::string& function, const std::string& more, int time, TraceText& text) {
  const std::string args = absl::Substitute(
      R"("Collective name":"$0","Process Group Name":"0","dtype":"Float","In msg nelems":4096,"Group size":2,$1)",
      function, more);
  if (dialect == Dialect::kParameters) text.Span("cpu_op", "record_param_comms", 8, time, 4, args);
  if (dialect == Dialect::kAnnotations) {
    text.Span("user_annotation", "nccl:" + function, 8, time, 4, R"("Input Dims":[[64,64]],"Input type":["float"])");
  }
  const std::string kernel = function == "send" || function == "recv" ? "SendRecv" : "AllReduce_Sum";
  text.Kernel("ncclDevKernel_" + kernel, 8, time, dialect == Dialect::kKernelArguments ? args : R"("graph node id":0)");
}

std::string KinetoSeed(Dialect dialect, int rank, int steps) {
  TraceText text;
  text.Thread(8, "thread 8 (pt_autograd_0)");
  for (int step = 0; step < steps; ++step) {
    const int time = 1000 * (step + 1);
    text.Span("user_annotation", absl::StrCat("ProfilerStep#", step), 7, time, 999, "");
    text.Kernel("gemm", 7, time + 10);
    AddCall(dialect, "allreduce", steps > 2 ? R"("Rank":0)" : absl::StrCat(R"("Seq":)", step), time + 100, text);
    if (steps > 2) continue;
    AddCall(dialect, rank == 0 ? "send" : "recv", R"("Dst Rank":1,"Src Rank":0)", time + 200, text);
    text.Span("user_annotation", "nccl:coalesced", 8, time + 200, 5, "");
    text.Span("cpu_op", "c10d::barrier", 8, time + 299, 9, "");
    AddCall(dialect, "barrier", R"("Global rank start":0,"Global rank stride":1)", time + 300, text);
    text.Span("gpu_memcpy", "Memcpy HtoD", 7, time + 400, 3, R"("bytes":64)");
  }
  return absl::Substitute(R"({"distributedInfo":{"rank":$0,"world_size":2,"pg_config":[
{"pg_name":"0","pg_desc":"mesh_dp","backend_config":"cuda:nccl","pg_size":2,"ranks":[0,1]}]},
"deviceProperties":[{"id":0,"name":"GPU \u00e9"}],"host_name":"node$0","baseTimeNanoseconds":1700000000000000000,
"traceEvents":$1})",
                          rank, text.Array());
}

std::string NdtimelineSeed(int replicas) {
  TraceText text;
  for (int rank = 0; rank < 2 * replicas; ++rank) {
    const int stage = rank / replicas;
    text.pid = rank % replicas;
    text.Thread(5 * rank, absl::StrCat("PP rank ", stage, ", TP rank 0, compute"));
    for (int step = 0; step < 2; ++step) {
      const auto add = [&](const char* name, int lane, int time) {
        text.Span(name, name, 5 * rank + lane, 1000 * step + time, 40,
                  absl::StrCat(R"("step":)", step, R"(,"model_chunk":0,"seq_id":0)"));
      };
      add("forward-compute", 0, 100 * stage);
      add(stage == 0 ? "forward-send" : "forward-recv", 1, 50);
      add("backward-compute", 0, 300 - 100 * stage);
      add(stage == 0 ? "backward-recv" : "backward-send", 1, 250);
      add(replicas > 1 ? "grads-reduce-scatter" : "embedding-grads-all-reduce", 3, 400);
      add("optimizer-clip-main-grad", 4, 500);
    }
  }
  return text.Array();
}

std::vector<std::string> ImportSeeds(const fs::path& /*folder*/) {
  std::vector<std::string> seeds = {NdtimelineSeed(1), NdtimelineSeed(2)};
  for (const Dialect dialect : {Dialect::kParameters, Dialect::kKernelArguments, Dialect::kAnnotations}) {
    seeds.push_back(KinetoSeed(dialect, 0, 1));
    for (const int steps : {2, 5})
      seeds.push_back(KinetoSeed(dialect, 0, steps) + '\f' + KinetoSeed(dialect, 1, steps));
  }
  return seeds;
}

}  // namespace

const Target kImportTarget = {"import", RunImport, ImportSeeds, MutateJson, KeepSomeEvents};

}  // namespace ndtrace::fuzz
