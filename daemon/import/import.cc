#include "daemon/import/import.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/system.h"
#include "daemon/import/communicators.h"
#include "daemon/import/numbering.h"
#include "daemon/import/peers.h"
#include "daemon/import/rank_writer.h"
#include "daemon/store/capture.h"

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
    if (OpenCapture(output_).ok()) {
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

struct StagedRank {
  RankCalls calls;
  std::string host;
  WrittenRank written;
  fs::path folder;
  fs::path file;
};

struct InputFile {
  fs::path path;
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

absl::StatusOr<std::vector<InputFile>> ListInputFiles(std::span<const fs::path> inputs) {
  std::vector<InputFile> files;
  std::map<fs::path, size_t> seen;
  const auto add = [&](const fs::path& path, bool named) {
    std::error_code error;
    const fs::path real = fs::canonical(path, error);
    const auto [index, is_new] = seen.try_emplace(error ? path : real, files.size());
    if (is_new) files.push_back({path});
    files[index->second].named |= named;
  };
  for (const fs::path& input : inputs) {
    std::error_code error;
    if (!fs::is_directory(input, error)) {
      NDT_RETURN_IF_ERROR(FileError(error, "read", input));
      add(input, true);
      continue;
    }
    std::set<fs::path> found;
    for (fs::recursive_directory_iterator it(input, error), end; !error && it != end; it.increment(error)) {
      const std::string name = it->path().filename().string();
      std::error_code ignored;
      if (name.starts_with('.') || (name.starts_with("part-") && ReadManifest(it->path()).ok())) {
        it.disable_recursion_pending();
      } else if (it->is_regular_file(ignored)) {
        found.insert(it->path());
      }
    }
    NDT_RETURN_IF_ERROR(FileError(error, "read all of the folder", input));
    for (const fs::path& path : found) add(path, false);
  }
  return files;
}

// "torch.profiler or ndtimeline".
std::string ListTools(std::span<const Importer> importers, const char* conjunction) {
  return absl::StrJoin(importers, conjunction, [](std::string* text, const Importer& each) { *text += each.tool; });
}

absl::Status StageFile(const Staging& staging, std::span<const Importer> importers, InputFile& file) {
  absl::StatusOr<Trace> trace = ReadTraceFile(file.path, importers);
  file.status = trace.status();
  if (file.unrelated()) return absl::OkStatus();
  if (!trace.ok()) {
    std::string advice;
    if (absl::IsOutOfRange(file.status)) advice = "; copy or export it again, or import the other files without it";
    if (absl::IsInvalidArgument(file.status)) {
      const bool all_json = std::ranges::all_of(importers, &Importer::make_event_reader);
      advice =
          absl::StrCat("; import reads the ", all_json ? "JSON " : "", "traces of ", ListTools(importers, " and "));
    }
    return {file.status.code(), absl::StrCat(file.path.string(), " ", file.status.message(), advice)};
  }
  for (RankTrace& rank : std::exchange(trace->ranks, {})) {
    rank.process.set_instance(RandomId());
    NDT_ASSIGN_OR_RETURN(const fs::path folder, staging.MakeFolder(absl::StrCat(rank.process.instance())));
    NDT_ASSIGN_OR_RETURN(const WrittenRank written, WriteRankRecords(folder, rank));
    std::string host = rank.host.empty() ? kUnknownHost : rank.host;
    file.ranks.push_back({std::move(rank), std::move(host), written, folder, file.path});
  }
  file.trace = *std::move(trace);
  return absl::OkStatus();
}

// Sorts the ranks, and numbers them by file if no trace states one.
absl::Status CheckRanks(std::vector<StagedRank>& ranks, std::vector<std::string>& notes) {
  const auto has_rank = [](const StagedRank& rank) { return rank.calls.process.has_rank(); };
  if (std::ranges::none_of(ranks, has_rank)) {
    if (const absl::Status status = CheckRank(ranks.size() - 1); !status.ok()) {
      return absl::ResourceExhaustedError(absl::StrCat("the job ", status.message()));
    }
    if (ranks.size() > 1) notes.emplace_back("no trace states its rank, so the ranks follow the order of the files");
    for (size_t i = 0; i < ranks.size(); ++i) ranks[i].calls.process.set_rank(i);
  } else if (const auto rank = std::ranges::find_if_not(ranks, has_rank); rank != ranks.end()) {
    return absl::FailedPreconditionError(
        absl::StrCat(rank->file.string(), " does not state its rank; put it in the name, as in rank3.json"));
  }
  std::ranges::stable_sort(ranks, {}, [](const StagedRank& rank) { return rank.calls.process.rank(); });
  const StagedRank* sized = nullptr;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const pb::Process& process = ranks[i].calls.process;
    if (i > 0 && process.rank() == ranks[i - 1].calls.process.rank()) {
      return absl::FailedPreconditionError(absl::StrCat(ranks[i - 1].file.string(), " and ", ranks[i].file.string(),
                                                        " are both of rank ", process.rank(),
                                                        "; import one file for each rank, all of the same steps"));
    }
    if (!process.has_world_size()) continue;
    if (sized != nullptr && sized->calls.process.world_size() != process.world_size()) {
      return absl::FailedPreconditionError(
          absl::StrCat(sized->file.string(), " is of a job of ", sized->calls.process.world_size(), " ranks and ",
                       ranks[i].file.string(), " of one of ", process.world_size(), "; import one job at a time"));
    }
    sized = &ranks[i];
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
  return absl::FailedPreconditionError(absl::StrCat(first.path.string(), " and ", second.path.string(),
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
      summary.passed_over.push_back({file.path, absl::StrCat(file.status.message())});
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
  if (ranks.empty()) {
    std::string message = "found no trace of " + ListTools(importers, " or ");
    if (files.empty()) return absl::NotFoundError(message + ": the folder holds no files; check its path");
    const auto json = std::ranges::find_if(
        files, [](const InputFile& file) { return file.path.filename().string().find(".json") != std::string::npos; });
    const InputFile& shown = json == files.end() ? files[0] : *json;
    return absl::NotFoundError(absl::StrCat(message, "; for one, ", shown.path.string(), " ", shown.status.message()));
  }
  for (const auto& [text, count] : counted) summary.notes.push_back(absl::StrCat(count, " ", text));
  std::vector<RankCalls*> calls;
  for (StagedRank& rank : ranks) calls.push_back(&rank.calls);
  TakeRanksFromCommunicators(calls);
  NDT_RETURN_IF_ERROR(CheckRanks(ranks, summary.notes));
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

}  // namespace

absl::StatusOr<ImportSummary> ImportTraces(std::span<const fs::path> inputs, const fs::path& output,
                                           const ImportProgress& progress, const FinishRankFolder& finish_rank,
                                           std::span<const Importer> importers) {
  NDT_ASSIGN_OR_RETURN(std::vector<InputFile> files, ListInputFiles(inputs));
  Staging staging(output);
  NDT_RETURN_IF_ERROR(staging.Create());
  absl::Mutex mutex;
  size_t files_read = 0;
  NDT_RETURN_IF_ERROR(ParallelFor(files.size(), [&](size_t index) {
    absl::Status status = StageFile(staging, importers, files[index]);
    const absl::MutexLock lock(&mutex);
    progress(++files_read, files.size());
    return status;
  }));

  ImportSummary summary;
  pb::Manifest manifest;
  NDT_ASSIGN_OR_RETURN(std::vector<StagedRank> ranks, GatherJob(files, importers, summary, manifest));
  std::vector<RankCalls*> calls;
  calls.reserve(ranks.size());
  for (StagedRank& rank : ranks) calls.push_back(&rank.calls);
  for (std::string& note : CompleteCommunicators(calls)) summary.notes.push_back(std::move(note));
  for (std::string& note : ResolvePeers(calls)) summary.notes.push_back(std::move(note));
  for (std::string& note : NumberCalls(calls)) summary.notes.push_back(std::move(note));
  NDT_RETURN_IF_ERROR(ParallelFor(ranks.size(), [&](size_t index) {
    StagedRank& rank = ranks[index];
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
  std::error_code error;
  manifest.set_job(fs::weakly_canonical(inputs[0], error).filename().string());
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
