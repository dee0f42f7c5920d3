#include "daemon/output/tables/parquet.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <cstdio>
#include <iostream>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/output/export/scope.h"
#include "daemon/output/export/trace_file.h"
#include "daemon/output/tables/schema.h"
#include "daemon/output/tables/values.h"

namespace ndtrace {
namespace {

// Readers disagree on how to undo escapes in a folder's name, so there are none. A checksum keeps changed names apart.
std::string PartitionValue(const std::string& name) {
  constexpr size_t kLongest = 128;
  std::string safe = name.substr(0, kLongest);
  for (char& c : safe) {
    if (!absl::ascii_isalnum(c) && c != '-' && c != '.') c = '_';
  }
  const bool means_null = safe.empty() || absl::EqualsIgnoreCase(safe, "null") || safe.starts_with("__HIVE");
  if (safe == name && !means_null) return name;
  return absl::StrFormat("%s~%08x", safe, crc32_z(0, reinterpret_cast<const Bytef*>(name.data()), name.size()));
}

class ParquetWriter {
 public:
  ParquetWriter(std::filesystem::path folder, TableSource& source, Database& database)
      : folder_(std::move(folder)), source_(source), database_(database) {}

  absl::Status WritePart(size_t part, const std::vector<size_t>& ranks) {
    const pb::Manifest& manifest = source_.timeline.capture.parts[part].manifest;
    const std::string stem =
        absl::StrCat("job=", PartitionValue(source_.job), "/host=", PartitionValue(source_.hosts[part]), "/",
                     PartName(manifest.part()));
    for (const Table& table : Tables()) {
      NDT_RETURN_IF_ERROR(IsKernels(table) ? WriteKernels(table, stem, ranks) : Write(table, stem, ranks));
    }
    return absl::OkStatus();
  }

  void Print(const std::vector<GlobalRank>& ranks, bool json) {
    std::vector<std::string> rows, notes = source_.Notes();
    for (const Table& table : Tables()) {
      rows.push_back(absl::StrFormat("%s: %d", json ? JsonString(table.name) : table.name, rows_[table.name]));
    }
    if (json) {
      for (std::string& note : notes) note = JsonString(note);
      std::cout << absl::StrFormat(
          "{\n  \"path\": %s,\n  \"format\": \"parquet\",\n  \"bytes\": %d,\n  \"ranks\": [%s],\n  \"rows\": {%s},\n"
          "  \"notes\": [%s]\n}\n",
          JsonString(folder_.string()), bytes_, absl::StrJoin(ranks, ", "), absl::StrJoin(rows, ", "),
          absl::StrJoin(notes, ", "));
      return;
    }
    std::cout << "Wrote " << FormatBytes(bytes_) << " in " << Printable(folder_.string()) << ". Rows of "
              << absl::StrJoin(rows, ", ") << "\n";
    for (const std::string& note : notes) std::cout << "Note: " << note << "\n";
  }

 private:
  std::filesystem::path PathOf(const Table& table, const std::string& stem) const {
    return folder_ / table.name / (stem + ".parquet");
  }

  // A file for each rank, so that a capture without its kernels leaves alone those that its own node has exported.
  absl::Status WriteKernels(const Table& table, const std::string& part_stem, const std::vector<size_t>& ranks) {
    for (const size_t index : ranks) {
      const Rank& rank = source_.timeline.ranks[index];
      const std::string stem = absl::StrFormat("%s-%016x-%d", part_stem, rank.files.instance, rank.head().device());
      if (source_.has_kernels[index]) NDT_RETURN_IF_ERROR(Write(table, stem, {index}));
      std::error_code error;
      source_.has_kernels[index] = std::filesystem::exists(PathOf(table, stem), error);
    }
    return absl::OkStatus();
  }

  absl::Status Write(const Table& table, const std::string& stem, const std::vector<size_t>& ranks) {
    const std::filesystem::path path = PathOf(table, stem);
    std::error_code error;
    std::filesystem::create_directories(path.parent_path(), error);
    if (error) return CannotWrite(path.parent_path(), error.message());
    TraceFile file;
    NDT_RETURN_IF_ERROR(file.Open(path));
    source_.chosen = ranks;
    const absl::StatusOr<int64_t> rows = database_.Count(absl::StrFormat(
        "COPY (SELECT * EXCLUDE (job, host) FROM scan_%s()) TO '%s' (FORMAT parquet, CODEC zstd, USE_TMP_FILE false)",
        table.name, file.OpenedPath()));
    if (!rows.ok()) return CannotWrite(path, absl::StrCat(rows.status().message()));
    rows_[table.name] += *rows;
    bytes_ += std::filesystem::file_size(file.OpenedPath(), error);
    return file.Commit();
  }

  static absl::Status CannotWrite(const std::filesystem::path& path, const std::string& cause) {
    return absl::UnknownError(absl::StrCat("cannot write ", path.string(), ": ", cause,
                                           "; give -o a folder that you can write to, with enough room"));
  }

  const std::filesystem::path folder_;
  TableSource& source_;
  Database& database_;
  std::map<std::string, int64_t> rows_;
  uint64_t bytes_ = 0;
};

// Stops at the first, since a shared folder may have millions.
bool HoldsParquet(const std::filesystem::path& folder) {
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    if (file.depth() == 2 && file->path().extension() == ".parquet") return true;
  }
  return false;
}

}  // namespace

absl::Status WriteParquet(const TablesRequest& request) {
  if (request.output.empty()) return absl::InvalidArgumentError("give -o the name of a folder");
  TableSource source;
  NDT_RETURN_IF_ERROR(source.Open(request));
  Database database;
  NDT_RETURN_IF_ERROR(database.Open(source));
  const std::vector<size_t> all = source.chosen;
  std::map<size_t, std::vector<size_t>> by_part;
  for (const size_t index : all) by_part[source.timeline.ranks[index].part].push_back(index);

  ParquetWriter writer(request.output, source, database);
  const bool on_terminal = isatty(STDERR_FILENO) != 0;
  size_t done = 0;
  for (const auto& [part, ranks] : by_part) {
    if (on_terminal) std::fprintf(stderr, "Exporting part %zu of %zu", ++done, by_part.size());
    const absl::Status status = writer.WritePart(part, ranks);
    if (on_terminal) std::fputs("\r\033[K", stderr);
    NDT_RETURN_IF_ERROR(status);
  }
  source.chosen = all;
  source.NoteLackingKernels("the same command with --local adds them on each node.");
  writer.Print(GlobalRanks(source.timeline, all), !request.json.empty());
  return absl::OkStatus();
}

bool IsParquetExport(const std::filesystem::path& folder) {
  return HoldsParquet(folder / "ranks") && !OpenCapture(folder).ok();
}

absl::Status ParquetFolder::Open(const TablesRequest& request, Database& database, TableSource& source) {
  if (!(request.mesh + request.attempt + request.ignore_ranges + request.raw_clocks + request.ranks).empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        request.capture, " is a Parquet export, which takes no option but --json; choose its rows with WHERE"));
  }
  folder_ = Fd(open(request.capture.c_str(), O_DIRECTORY | O_CLOEXEC));
  if (!folder_.valid()) return absl::ErrnoToStatus(errno, "cannot read " + request.capture);
  for (const Table& table : Tables()) {
    // The empty scan gives the columns and their order even without a file, and tells whether the table was read.
    std::string view = absl::StrFormat("CREATE VIEW %1$s AS FROM scan_%1$s()", table.name);
    if (HoldsParquet(std::filesystem::path(request.capture) / table.name)) {
      absl::StrAppendFormat(&view,
                            " UNION ALL BY NAME FROM read_parquet('/proc/self/fd/%d/%s/*/*/*.parquet', "
                            "hive_partitioning = true, hive_types_autocast = false)",
                            folder_.get(), table.name);
    }
    NDT_RETURN_IF_ERROR(database.Execute(view));
  }
  NDT_ASSIGN_OR_RETURN(without_kernels_, database.Count("SELECT count(*) FROM ranks WHERE NOT has_kernels"));
  NDT_ASSIGN_OR_RETURN(const int64_t missing,
                       database.Count("SELECT coalesce(sum(lacking), 0)::BIGINT FROM (SELECT max(world_size) - "
                                      "count(DISTINCT rank) AS lacking FROM ranks GROUP BY job, capture)"));
  if (missing > 0) source.Note(absl::StrCat("The export lacks ", Plural(missing, "rank"), " of its jobs."));
  NDT_ASSIGN_OR_RETURN(const int64_t lossy,
                       database.Count("SELECT count(*) FROM ranks WHERE lost_records > 0 OR NOT complete"));
  if (lossy > 0) source.Note(absl::StrCat("Records of ", Plural(lossy, "rank"), " were lost or cut off."));
  return absl::OkStatus();
}

void ParquetFolder::NoteLackingKernels(TableSource& source) const {
  if (without_kernels_ == 0) return;
  source.Note(absl::StrCat("The table kernels lacks ", Plural(without_kernels_, "rank"), ": see ranks.has_kernels."));
}

}  // namespace ndtrace
