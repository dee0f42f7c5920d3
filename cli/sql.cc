#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/system.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "daemon/output/tables/request.h"
#include "daemon/store/download.h"

namespace ndtrace {
namespace {

absl::StatusOr<std::string> FindSqlProgram() {
  std::string path = ProgramFolder() / "ndtrace-sql";
  if (access(path.c_str(), X_OK) == 0) return path;
  return absl::NotFoundError(absl::StrCat("SQL and Parquet need the program ", path,
                                          ", which is missing. Install the whole ndtrace package, or run "
                                          "deploy/install-deps.sh, which adds DuckDB, and build again"));
}

TablesRequest RequestFor(const std::filesystem::path& capture, const TimelineOptions& timeline, bool json) {
  return {.capture = capture,
          .mesh = timeline.mesh,
          .attempt = timeline.attempt ? absl::StrCat(*timeline.attempt) : "",
          .ignore_ranges = timeline.ignore_ranges ? "1" : "",
          .raw_clocks = timeline.correct_clocks ? "" : "1",
          .json = json ? "1" : ""};
}

absl::Status BecomeSqlProgram(const std::string& program, const TablesRequest& request) {
  std::vector<const char*> arguments = {program.c_str()};
  for (const auto field : kTablesArguments) arguments.push_back((request.*field).c_str());
  arguments.push_back(nullptr);
  execv(program.c_str(), const_cast<char**>(arguments.data()));
  return absl::ErrnoToStatus(errno, "cannot run " + program);
}

// It is not fetched into the capture: other nodes are reading that, and must all find the same clocks in it.
absl::Status FetchOwnPart(const Client& client, const pb::Manifest& manifest, std::string& folder) {
  std::error_code error;
  std::string name = std::filesystem::temp_directory_path(error) / absl::StrCat(kFetchedPrefix, "XXXXXX");
  if (error || mkdtemp(name.data()) == nullptr) {
    return absl::ErrnoToStatus(error ? error.value() : errno, "cannot make a folder in TMPDIR for this node's kernels");
  }
  folder = name;
  pb::FetchRequest request;
  request.set_recording(manifest.recording());
  pb::JobSelector& job = *request.mutable_job();
  job.set_name(manifest.job());
  job.set_uid(manifest.uid());
  job.set_attempt(manifest.attempt());
  job.add_hosts(manifest.host());  // So that the daemon asks no other.
  Download download(folder);
  return client.Fetch(request, download);
}

absl::Status AskOwnDaemon(const Capture& capture, const std::filesystem::path& runtime_dir, TablesRequest& request) {
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(runtime_dir));
  NDT_ASSIGN_OR_RETURN(const pb::JobsReply own, client.Jobs());
  if (!own.hosts().empty()) request.host = own.hosts(0).host();
  const auto lacks_kernels = [](const ProcessFiles& files) { return files.segments.empty(); };
  const auto part = std::ranges::find_if(capture.parts, [&](const Part& each) {
    return each.manifest.host() == request.host && std::ranges::any_of(each.processes, lacks_kernels);
  });
  return part == capture.parts.end() ? absl::OkStatus() : FetchOwnPart(client, part->manifest, request.fetched);
}

absl::Status ChooseOwnPart(const ExportCommand& command, TablesRequest& request) {
  NDT_ASSIGN_OR_RETURN(const Capture capture, OpenCapture(command.capture));
  request.host = HostName();
  const auto of_daemon = [](const Part& part) {
    return !part.manifest.has_launch() && part.manifest.source() == "agent";
  };
  if (std::ranges::none_of(capture.parts, of_daemon)) return absl::OkStatus();
  absl::Status status = AskOwnDaemon(capture, command.runtime_dir, request);
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(status.message(), ". --host NAME exports only what the capture has of a host")};
}

}  // namespace

absl::Status RunSql(const SqlOptions& options) {
  NDT_ASSIGN_OR_RETURN(const std::string program, FindSqlProgram());
  TablesRequest request = RequestFor(options.capture, options.timeline, options.json);
  request.command = "sql";
  request.query = options.query;
  request.ranks = options.ranks == "all" ? "" : options.ranks;
  request.csv = options.csv ? "1" : "";
  return BecomeSqlProgram(program, request);
}

absl::Status RunParquetExport(const ExportCommand& command) {
  NDT_ASSIGN_OR_RETURN(const std::string program, FindSqlProgram());
  TablesRequest request = RequestFor(command.capture, command.timeline, command.json);
  request.command = "export";
  request.output = command.output.path;
  request.host = command.host;
  const absl::Cleanup remove = [&] { RemoveFetched(request); };
  if (command.local) NDT_RETURN_IF_ERROR(ChooseOwnPart(command, request));
  return BecomeSqlProgram(program, request);
}

}  // namespace ndtrace
