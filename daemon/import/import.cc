#include "daemon/import/import.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/system.h"
#include "daemon/import/communicators.h"
#include "daemon/import/cycles.h"
#include "daemon/import/dumps.h"
#include "daemon/import/files/archive.h"
#include "daemon/import/numbering.h"
#include "daemon/import/peers.h"
#include "daemon/import/rank_writer.h"
#include "daemon/import/unstated_ranks.h"
#include "daemon/store/capture.h"
#include "daemon/store/snapshot_file.h"

namespace ndtrace {
namespace {

namespace fs = std::filesystem;

absl::Status FileError(const std::error_code& error, std::string_view action, const fs::path& path) {
  if (!error) return absl::OkStatus();
  return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot ", std::string(action), " ", path.string()));
}

// A hidden folder within the output. Whatever was made for it is removed unless the import has put parts there.
class Staging {
 public:
  explicit Staging(fs::path output) : output_(std::move(output)) {}
  ~Staging() {
    std::error_code error;
    if (!folder_.empty()) fs::remove_all(folder_, error);
    for (const fs::path& made : made_) fs::remove(made, error);
  }

  absl::Status Create() {
    std::error_code error;
    if (fs::exists(output_, error) && !fs::is_directory(output_, error)) {
      return absl::FailedPreconditionError(absl::StrCat(output_.string(), " is a file; give -o a folder"));
    }
    if (OpenCapture(output_).ok() || ReadSnapshot(output_).ok()) {
      return absl::AlreadyExistsError(absl::StrCat(output_.string(), " holds a capture already; give -o a new folder"));
    }
    for (fs::path path = output_; path.has_relative_path() && !fs::exists(path, error); path = path.parent_path()) {
      if (!fs::is_symlink(path, error)) made_.push_back(path);
    }
    NDT_RETURN_IF_ERROR(MakeFolders(output_));
    std::string name = output_ / ".import-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) return FileError({errno, std::generic_category()}, "write in", output_);
    folder_ = name;
    return absl::OkStatus();
  }

  absl::StatusOr<fs::path> MakeFolder(const std::string& name) const {
    std::error_code error;
    fs::create_directory(folder_ / name, error);
    NDT_RETURN_IF_ERROR(FileError(error, "write in", output_));
    return folder_ / name;
  }

  const fs::path& folder() const { return folder_; }

  absl::Status Publish(const std::vector<fs::path>& parts) const {
    std::error_code error;
    size_t moved = 0;
    for (; moved < parts.size() && !error; ++moved) fs::rename(parts[moved], output_ / parts[moved].filename(), error);
    std::error_code ignored;
    while (error && moved-- > 0) fs::remove_all(output_ / parts[moved].filename(), ignored);
    return FileError(error, "write in", output_);
  }

 private:
  const fs::path output_;
  fs::path folder_;
  std::vector<fs::path> made_;  // Innermost first.
};

struct InputFile {
  fs::path path;
  fs::path shown;
  bool named = false;  // It was named on the command line, and not just found in a folder.
  absl::Status status;
  Trace trace;  // Without its ranks.
  std::vector<StagedRank> ranks;

  // A cut-off file in a folder may be anything, unless its name says JSON.
  bool unrelated() const {
    const std::string name = path.filename().string();
    const bool json = name.ends_with(".json") || name.ends_with(".json.gz");
    return !named && (absl::IsInvalidArgument(status) || (absl::IsOutOfRange(status) && !json));
  }
};

absl::StatusOr<std::vector<InputFile>> ListInputFiles(std::span<const ImportSource> inputs) {
  std::vector<InputFile> files;
  std::map<fs::path, size_t> seen;
  const auto add = [&](const fs::path& path, const fs::path& shown, bool named) {
    std::error_code error;
    const fs::path real = fs::canonical(path, error);
    const auto [index, is_new] = seen.try_emplace(error ? path : real, files.size());
    if (is_new) files.push_back({path, shown});
    files[index->second].named |= named;
  };
  for (const auto& [input, shown] : inputs) {
    std::error_code error;
    if (!fs::is_directory(input, error)) {
      NDT_RETURN_IF_ERROR(FileError(error, "read", input));
      add(input, shown, true);
      continue;
    }
    std::set<fs::path> found;
    for (fs::recursive_directory_iterator it(input, error), end; !error && it != end; it.increment(error)) {
      const std::string name = it->path().filename().string();
      std::error_code ignored;
      if (name.starts_with('.') || name == "__MACOSX" || (name.starts_with("part-") && ReadManifest(it->path()).ok())) {
        it.disable_recursion_pending();
      } else if (it->is_regular_file(ignored)) {
        found.insert(it->path());
      }
    }
    NDT_RETURN_IF_ERROR(FileError(error, "read all of the folder", input));
    for (const fs::path& path : found) add(path, shown / path.lexically_relative(input), false);
  }
  return files;
}

// "torch.profiler, ndtimeline or XLA".
std::string ListTools(std::span<const Importer> importers, const char* conjunction) {
  std::string text;
  for (const Importer& each : importers)
    text.append(text.empty() ? "" : &each == &importers.back() ? conjunction : ", ").append(each.tool);
  return text;
}

absl::Status StageFile(const Staging& staging, std::span<const Importer> importers, InputFile& file) {
  absl::StatusOr<Trace> trace = ReadTraceFile(file.path, importers, staging.folder());
  file.status = trace.status();
  if (file.unrelated()) return absl::OkStatus();
  if (!trace.ok()) {
    std::string advice;
    if (absl::IsOutOfRange(file.status)) advice = "; copy or export it again, or import the other files without it";
    if (absl::IsInvalidArgument(file.status)) advice = "; import reads the traces of " + ListTools(importers, " and ");
    return {file.status.code(), absl::StrCat(file.shown.string(), " ", file.status.message(), advice)};
  }
  for (RankTrace& rank : std::exchange(trace->ranks, {})) {
    rank.process.set_instance(RandomId());
    NDT_ASSIGN_OR_RETURN(const fs::path folder, staging.MakeFolder(absl::StrCat(rank.process.instance())));
    NDT_ASSIGN_OR_RETURN(const WrittenRank written, WriteRankRecords(folder, rank));
    std::string host = rank.host.empty() ? kUnknownHost : rank.host;
    file.ranks.push_back({std::move(rank), std::move(host), written, folder, file.shown});
  }
  file.trace = *std::move(trace);
  return absl::OkStatus();
}

// Archives that lie in a folder are opened only if nothing beside them is a trace, since they are often copies of it.
absl::Status StageFiles(const Staging& staging, std::span<const Importer> importers, const ImportProgress& progress,
                        std::vector<InputFile>& files) {
  std::vector<InputFile> pending, archives;
  for (InputFile& file : std::exchange(files, {}))
    (IsArchive(file.path) ? archives : pending).push_back(std::move(file));
  for (const bool named : {true, false}) {
    const bool has_trace = std::ranges::any_of(files, [](const InputFile& file) { return file.status.ok(); });
    for (InputFile& archive : archives) {
      if (archive.named != named) continue;
      if (has_trace) {
        files.push_back({.shown = archive.shown, .status = absl::InvalidArgumentError("is an archive beside traces")});
        continue;
      }
      NDT_ASSIGN_OR_RETURN(const fs::path folder, staging.MakeFolder(absl::StrCat(RandomId())));
      if (const absl::Status status = UnpackArchive(archive.path, folder); !status.ok())
        return {status.code(), absl::StrCat(archive.shown.string(), " ", status.message())};
      const ImportSource unpacked{folder, archive.shown};
      NDT_ASSIGN_OR_RETURN(std::vector<InputFile> inside, ListInputFiles({&unpacked, 1}));
      std::ranges::move(inside, std::back_inserter(pending));
    }
    absl::Mutex mutex;
    size_t files_read = 0;
    NDT_RETURN_IF_ERROR(ParallelFor(pending.size(), [&](size_t index) {
      absl::Status status = StageFile(staging, importers, pending[index]);
      const absl::MutexLock lock(&mutex);
      progress(++files_read, pending.size());
      return status;
    }));
    std::ranges::move(pending, std::back_inserter(files));
    pending.clear();
  }
  return absl::OkStatus();
}

// Numbers the ranks by host and pid if no trace states one.
absl::Status CheckRanks(std::vector<StagedRank>& ranks, std::vector<std::string>& notes) {
  const auto has_rank = [](const StagedRank& rank) { return rank.calls.process.has_rank(); };
  if (std::ranges::none_of(ranks, has_rank)) {
    if (const absl::Status status = CheckRank(ranks.size() - 1); !status.ok()) {
      return absl::ResourceExhaustedError(absl::StrCat("the job ", status.message()));
    }
    if (ranks.size() > 1) {
      notes.emplace_back(
          "no trace states or shows its rank, so the ranks are a guess, in the order of hosts, pids and "
          "files; check a blamed rank's host and file");
    }
    const auto key = [](const StagedRank& each) {
      return absl::StrCat(each.host, " ", each.host != kUnknownHost ? each.calls.process.pid() : 0, " ",
                          each.file.string());
    };
    std::stable_sort(ranks.begin(), ranks.end(),
                     [&](const auto& a, const auto& b) { return NaturallyBefore(key(a), key(b)); });
    for (size_t i = 0; i < ranks.size(); ++i) {
      // A process that is traced again later is the same rank.
      const bool again = i > 0 && ranks[i].host == ranks[i - 1].host && ranks[i].host != kUnknownHost &&
                         ranks[i].file != ranks[i - 1].file &&
                         ranks[i].calls.process.pid() == ranks[i - 1].calls.process.pid() &&
                         ranks[i].written.times.earliest > ranks[i - 1].written.times.latest;
      ranks[i].calls.process.set_rank(i == 0 ? 0 : ranks[i - 1].calls.process.rank() + !again);
    }
  } else if (const auto rank = std::ranges::find_if_not(ranks, has_rank); rank != ranks.end()) {
    return absl::FailedPreconditionError(
        absl::StrCat(rank->file.string(), " does not state its rank; put it in the name, as in rank3.json"));
  }
  std::ranges::stable_sort(ranks, {}, [](const StagedRank& rank) { return rank.calls.process.rank(); });
  const StagedRank* sized = nullptr;
  for (const StagedRank& rank : ranks) {
    const pb::Process& process = rank.calls.process;
    if (!process.has_world_size()) continue;
    if (sized != nullptr && sized->calls.process.world_size() != process.world_size()) {
      return absl::FailedPreconditionError(
          absl::StrCat(sized->file.string(), " is of a job of ", sized->calls.process.world_size(), " ranks and ",
                       rank.file.string(), " of one of ", process.world_size(), "; import one job at a time"));
    }
    sized = &rank;
  }
  return absl::OkStatus();
}

absl::Status CheckFilesCanShareCapture(const InputFile& first, const InputFile& second) {
  const Importer& a = *first.trace.importer;
  const Importer& b = *second.trace.importer;
  std::string reason;
  if (a.file_holds_whole_job || b.file_holds_whole_job) {
    reason.append((a.file_holds_whole_job ? a : b).a_file).append(" holds a whole job");
  } else if (&a != &b) {
    reason.append("one is ").append(a.a_file).append(" and the other ").append(b.a_file);
  } else {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrCat(first.shown.string(), " and ", second.shown.string(),
                                                    " cannot share a capture, since ", reason,
                                                    "; import one at a time"));
}

// Takes the ranks out of the files, and describes the job in `manifest`.
absl::StatusOr<std::vector<StagedRank>> GatherJob(std::vector<InputFile>& files, std::span<const Importer> importers,
                                                  ImportSummary& summary, pb::Manifest& manifest) {
  std::vector<StagedRank> ranks;
  CountedNotes counted;
  const InputFile* first = nullptr;
  for (InputFile& file : files) {
    if (!file.status.ok()) {
      summary.passed_over.push_back({file.shown, absl::StrCat(file.status.message())});
      continue;
    }
    if (first == nullptr) first = &file;
    if (first != &file) NDT_RETURN_IF_ERROR(CheckFilesCanShareCapture(*first, file));
    summary.source = file.trace.importer->source;
    manifest.set_source(summary.source);
    manifest.set_mesh(file.trace.mesh);
    SetCapabilities(file.trace.importer->capabilities, manifest);
    summary.notes.insert(summary.notes.end(), file.trace.notes.begin(), file.trace.notes.end());
    for (const auto& [text, count] : file.trace.counted_notes) counted[text] += count;
    std::move(file.ranks.begin(), file.ranks.end(), std::back_inserter(ranks));
  }
  if (first == nullptr) {
    std::string message = "found no trace of " + ListTools(importers, " or ");
    if (files.empty()) return absl::NotFoundError(message + ": the folder holds no files; check its path");
    // A file that is recognised as something tells the most, and after it one that is meant to be JSON.
    const InputFile& shown = *std::ranges::max_element(files, {}, [](const InputFile& file) {
      return std::pair(
          absl::StartsWith(file.status.message(), "is a") || absl::StartsWith(file.status.message(), "is the"),
          absl::StrContains(file.shown.filename().string(), ".json"));
    });
    return absl::NotFoundError(absl::StrCat(message, "; for one, ", shown.shown.string(), " ", shown.status.message()));
  }
  for (const auto& [text, count] : counted) summary.notes.push_back(absl::StrCat(count, " ", text));
  std::vector<RankCalls*> calls;
  for (StagedRank& rank : ranks) calls.push_back(&rank.calls);
  TakeRanksFromCommunicators(calls);
  summary.of_dumps = first->trace.dump.has_value();
  if (!summary.of_dumps) NDT_RETURN_IF_ERROR(CheckRanks(ranks, summary.notes));
  return ranks;
}

absl::StatusOr<fs::path> AssemblePart(const Staging& staging, pb::Manifest manifest,
                                      std::span<const StagedRank* const> ranks) {
  manifest.set_part(RandomId());
  manifest.set_host(ranks[0]->host);
  NDT_ASSIGN_OR_RETURN(fs::path part, staging.MakeFolder(PartName(manifest.part())));
  TimeRange times;
  for (const StagedRank* rank : ranks) {
    pb::ProcessEntry& entry = *manifest.add_processes();
    entry.set_instance(rank->calls.process.instance());
    entry.set_rank(rank->calls.process.rank());
    entry.set_finished(true);
    entry.mutable_tallies()->Assign(rank->written.tallies.begin(), rank->written.tallies.end());
    times.Add(rank->written.times.earliest);
    times.Add(rank->written.times.latest);
    std::error_code error;
    for (fs::directory_iterator it(rank->folder, error), end; !error && it != end;) {
      fs::rename(it->path(), part / it->path().filename(), error);
      if (!error) it.increment(error);
    }
    NDT_RETURN_IF_ERROR(FileError(error, "write in", part));
  }
  manifest.set_begin_ns(times.earliest);
  manifest.set_end_ns(times.latest);
  NDT_RETURN_IF_ERROR(WriteManifest(part, manifest));
  return part;
}

absl::Status WriteDumps(std::vector<InputFile>& files, const std::string& job, const fs::path& output,
                        ImportSummary& summary) {
  std::vector<DumpFile> dumps;
  for (InputFile& file : files) {
    if (file.trace.dump) dumps.push_back({file.shown, &*file.trace.dump});
  }
  NDT_ASSIGN_OR_RETURN(pb::JobSnapshot snapshot, SnapshotOfDumps(dumps, summary.notes));
  snapshot.set_name(job);
  for (const pb::HostSnapshot& host : snapshot.hosts()) {
    const pb::ProcessSnapshot& process = host.processes(0);
    summary.ranks.push_back({GlobalRank{process.rank()}, host.host(), process.dump().file(), 0,
                             process.dump().operations().size() * uint64_t{1}});
  }
  std::ranges::sort(summary.ranks, {}, &ImportSummary::Rank::rank);
  return WriteSnapshot(output, snapshot);
}

// Numbers the calls across ranks, and gives one entry a rank.
absl::StatusOr<std::vector<StagedRank>> MatchRanks(const Staging& staging, std::vector<StagedRank> ranks,
                                                   std::vector<std::string>& notes) {
  NDT_ASSIGN_OR_RETURN(std::vector<std::vector<StagedRank>> cycles, SplitIntoCycles(std::move(ranks)));
  for (std::vector<StagedRank>& cycle : cycles) {
    std::vector<RankCalls*> calls;
    for (StagedRank& rank : cycle) calls.push_back(&rank.calls);
    for (const auto match : {CompleteCommunicators, ResolvePeers, NumberCalls}) {
      for (std::string& note : match(calls)) {
        if (std::ranges::count(notes, note) == 0) notes.push_back(std::move(note));
      }
    }
  }
  return JoinCycles(
      std::move(cycles), [&] { return staging.MakeFolder(absl::StrCat(RandomId())); }, notes);
}

}  // namespace

absl::StatusOr<ImportSummary> ImportTraces(std::span<const fs::path> inputs, const fs::path& output,
                                           const ImportProgress& progress, const FinishRankFolder& finish_rank,
                                           std::span<const Importer> importers) {
  std::vector<ImportSource> sources;
  for (const fs::path& input : inputs) sources.push_back({input, input});
  return ImportTraces(sources, output, progress, finish_rank, importers);
}

absl::StatusOr<ImportSummary> ImportTraces(std::span<const ImportSource> inputs, const fs::path& output,
                                           const ImportProgress& progress, const FinishRankFolder& finish_rank,
                                           std::span<const Importer> importers) {
  NDT_ASSIGN_OR_RETURN(std::vector<InputFile> files, ListInputFiles(inputs));
  Staging staging(output);
  NDT_RETURN_IF_ERROR(staging.Create());
  NDT_RETURN_IF_ERROR(StageFiles(staging, importers, progress, files));

  ImportSummary summary;
  pb::Manifest manifest;
  NDT_ASSIGN_OR_RETURN(std::vector<StagedRank> ranks, GatherJob(files, importers, summary, manifest));
  std::error_code error;
  manifest.set_job(fs::weakly_canonical(inputs[0].shown, error).filename().string());
  if (summary.of_dumps) {
    NDT_RETURN_IF_ERROR(WriteDumps(files, manifest.job(), output, summary));
    return summary;
  }
  NDT_ASSIGN_OR_RETURN(ranks, MatchRanks(staging, std::move(ranks), summary.notes));
  // Large ranks are finished one at a time, so that memory does not grow with the number of cores.
  constexpr uint64_t kLargeRankKernels = 250'000;
  absl::Mutex large_rank;
  NDT_RETURN_IF_ERROR(ParallelFor(ranks.size(), [&](size_t index) {
    StagedRank& rank = ranks[index];
    const absl::MutexLockMaybe lock(rank.written.kernels > kLargeRankKernels ? &large_rank : nullptr);
    const absl::Status status = WriteCalls(rank.folder, rank.calls, rank.written);
    if (!status.ok()) return absl::Status(status.code(), absl::StrCat(rank.file.string(), ": ", status.message()));
    return finish_rank(rank.folder);
  }));

  std::map<std::string, std::vector<const StagedRank*>> by_host;
  for (const StagedRank& rank : ranks) {
    by_host[rank.host].push_back(&rank);
    const uint64_t operations = std::ranges::count_if(rank.calls.calls, &CommunicationCall::has_kernel);
    summary.ranks.push_back(
        {GlobalRank{rank.calls.process.rank()}, rank.host, rank.file, rank.written.kernels, operations});
  }
  manifest.set_recording(RandomId());
  manifest.mutable_notes()->Assign(summary.notes.begin(), summary.notes.end());
  std::vector<fs::path> parts;
  for (const auto& [host, on_host] : by_host) {
    NDT_ASSIGN_OR_RETURN(parts.emplace_back(), AssemblePart(staging, manifest, on_host));
    manifest.clear_notes();
  }
  NDT_RETURN_IF_ERROR(staging.Publish(parts));
  return summary;
}

}  // namespace ndtrace
