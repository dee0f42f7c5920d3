// ndtrace-sql does the work of `ndtrace-cli sql` and `ndtrace-cli export --format parquet`.

#include <csignal>
#include <cstdio>
#include <new>

#include "absl/strings/str_split.h"
#include "base/text.h"
#include "daemon/output/tables/parquet.h"
#include "daemon/output/tables/query.h"

namespace ndtrace {
namespace {

absl::Status Serve(const TablesRequest& request) {
  // A closed pipe or a limit on file sizes then fails the write, and temporary files are still removed.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    absl::Status status = request.command == "sql" ? PrintQuery(request) : WriteParquet(request);
    if (std::fflush(stdout) != 0) status.Update(absl::ErrnoToStatus(errno, "cannot write the output"));
    return status;
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory; try a larger machine");
  }
}

int Main(int argc, char** argv) {
  TablesRequest request;
  if (argc != 1 + kTablesArguments.size() || argv[1] != request.version) {
    std::fputs("ndtrace-sql " NDTRACE_VERSION
               " serves the ndtrace-cli of the same version; see `ndtrace-cli sql --help`\n",
               stderr);
    return 2;
  }
  for (const auto field : kTablesArguments) request.*field = *++argv;
  const absl::Status status = Serve(request);
  RemoveFetched(request);
  if (status.ok()) return 0;
  // DuckDB's messages have several lines, one of which points at the mistake.
  std::fputs("ndtrace-cli: ", stderr);
  for (const std::string& line : std::vector<std::string>(absl::StrSplit(status.message(), '\n'))) {
    std::fprintf(stderr, "%s\n", Printable(line).c_str());
  }
  return 1;
}

}  // namespace
}  // namespace ndtrace

int main(int argc, char** argv) { return ndtrace::Main(argc, argv); }
