// Flight Recorder's dumps, through to `hang`. An input is a job's dumps, with a line of dashes between two.

#include <fstream>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "daemon/import/import.h"
#include "daemon/output/hang_render.h"
#include "daemon/store/snapshot_file.h"
#include "tests/fuzz/target.h"

namespace ndtrace::fuzz {
namespace {

constexpr char kBetweenDumps[] = "\n--\n";

std::vector<std::string> SplitDumps(std::string_view input) {
  return absl::StrSplit(absl::string_view(input.data(), input.size()), kBetweenDumps);
}

void RunDumps(std::string_view input, Depth depth, const fs::path& folder) {
  if (depth == kDecode) {
    std::string_view unread = input;
    const auto read = [&](char* buffer, size_t size) {
      const size_t count = unread.copy(buffer, size);
      unread.remove_prefix(count);
      return count;
    };
    return NoteOutcome(ReadTrace({"trace_0", input.substr(0, 4096), read}, RegisteredImporters()).status());
  }
  fs::create_directory(folder);
  std::vector<fs::path> files;
  for (const std::string& dump : SplitDumps(input)) {
    files.push_back(folder / absl::StrCat("trace_", files.size()));
    std::ofstream(files.back()) << dump;
  }
  const absl::StatusOr<ImportSummary> summary = ImportTraces(
      files, folder / "capture", [](size_t, size_t) {}, [](const fs::path&) { return absl::OkStatus(); });
  NoteOutcome(summary.status());
  if (!summary.ok() || !summary->of_dumps) return;
  const absl::StatusOr<pb::JobSnapshot> snapshot = ReadSnapshot(folder / "capture");
  RequireOk(snapshot.status());
  const absl::StatusOr<Hang> hang = AnalyseHang(*snapshot);
  RequireOk(hang.status());
  NoteOutcome(RenderText(*hang));
}

// NCCL's dumps list their groups, and have sends and batches.
std::string NcclDump(int rank) {
  std::vector<std::string> entries;
  const std::string transfer = absl::StrCat(rank == 0 ? "send 0->1" : "recv 1<-0");
  for (const std::string& name : std::vector<std::string>{"all_reduce", transfer, transfer, "coalesced"}) {
    entries.push_back(
        absl::Substitute(R"({"collective_seq_id":1,"p2p_seq_id":$0,"is_p2p":$1,"process_group":["0","default_pg"],)"
                         R"("profiling_name":"nccl:$2","input_sizes":[[8,4]],"input_dtypes":["Float"],"state":"$3"})",
                         entries.empty() ? 0 : 1, !entries.empty(), name, entries.empty() ? "completed" : "scheduled"));
  }
  return absl::StrCat(R"({"version":"2.4","pg_config":{"0":{"desc":"default_pg","ranks":"[0, 1, 2]"}},"entries":[)",
                      "\n", absl::StrJoin(entries, ",\n"), "\n]}");
}

// It is run from the repository's root.
std::vector<std::string> DumpSeeds(const fs::path& /*folder*/) {
  std::vector<std::string> seeds = {NcclDump(0) + kBetweenDumps + NcclDump(1)};
  for (const fs::path& job : fs::directory_iterator("tests/captures/flight-recorder")) {
    std::vector<std::string> dumps;
    for (const fs::path& file : fs::directory_iterator(job)) {
      std::ostringstream bytes;
      bytes << std::ifstream(file).rdbuf();
      dumps.push_back(bytes.str());
    }
    seeds.push_back(absl::StrJoin(dumps, kBetweenDumps));
  }
  return seeds;
}

void MutateDumps(std::string& input, Random& random) {
  absl::StartsWith(input, "{") ? MutateJson(input, random) : MutateBytes(input);
}

void KeepOneDump(std::string& input, Random& random) {
  const std::vector<std::string> dumps = SplitDumps(input);
  input = dumps[random() % dumps.size()];
}

}  // namespace

const Target kDumpsTarget = {"dumps", RunDumps, DumpSeeds, MutateDumps, KeepOneDump};

}  // namespace ndtrace::fuzz
