#include "daemon/analysis/report.h"

#include <sys/ioctl.h>

#include <algorithm>
#include <cstdlib>

#include "base/status.h"
#include "cli/commands.h"
#include "daemon/output/export/trace_file.h"
#include "daemon/output/page/html.h"
#include "daemon/output/render.h"

namespace ndtrace {
namespace {

TextOptions TextOptionsFor(const ReportOptions& options) {
  // Longer lines are hard to read, and a narrower terminal has no room for the bars either way.
  constexpr size_t kFewestColumns = 60, kMostColumns = 120;
  TextOptions text{.full = options.full,
                   .capture = options.given_capture.empty() ? options.capture.string() : options.given_capture};
  winsize size{};
  if (ioctl(fileno(options.out), TIOCGWINSZ, &size) != 0) return text;
  if (size.ws_col != 0) text.columns = std::clamp<size_t>(size.ws_col, kFewestColumns, kMostColumns);
  const char *no_colour = std::getenv("NO_COLOR"), *terminal = std::getenv("TERM");
  text.colour =
      (no_colour == nullptr || *no_colour == '\0') && (terminal == nullptr || terminal != std::string_view("dumb"));
  return text;
}

}  // namespace

void PrintReport(const Timeline& timeline, const Report& report, const ReportOptions& options) {
  const auto write = [&](std::string_view text) { std::fwrite(text.data(), 1, text.size(), options.out); };
  if (options.json) return WriteJson(timeline, report, options.name_capture ? options.capture : "", write);
  write(RenderText(timeline, report, TextOptionsFor(options)));
}

absl::StatusOr<int> RunReport(const ReportOptions& options) {
  TraceFile page;  // Opened first, so that a bad path fails before the long analysis.
  if (!options.html.empty()) NDT_RETURN_IF_ERROR(page.Open(options.html));
  NDT_ASSIGN_OR_RETURN(const Timeline timeline, Timeline::Open(options.capture, options.timeline));
  NDT_ASSIGN_OR_RETURN(const Report report, Analyse(timeline));
  if (!options.html.empty()) {
    NDT_ASSIGN_OR_RETURN(const std::string html, RenderHtml(timeline, report));
    page.Append(html);
    NDT_RETURN_IF_ERROR(page.Commit());
  }
  PrintReport(timeline, report, options);
  if (options.check && !report.findings.empty()) return kExitFound;
  if (options.check && report.verdict.outcome >= Verdict::kNoGpuWork) {
    return absl::FailedPreconditionError("--check cannot pass, as the report is inconclusive");
  }
  return 0;
}

}  // namespace ndtrace
