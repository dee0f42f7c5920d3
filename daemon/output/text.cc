#include "base/text.h"

#include "absl/strings/str_format.h"
#include "base/statistics.h"
#include "daemon/output/render.h"

namespace ndtrace {

std::string RenderText(const Timeline& timeline, const Report& report) {
  std::string text = absl::StrFormat("Mesh %s (%s). %s of %s, %d microbatches.\n", timeline.mesh.ToString(),
                                     timeline.mesh.source, Plural(timeline.steps.size(), "step"),
                                     FormatDuration(report.median_step_ns), timeline.microbatches);
  for (const std::string& line : timeline.mesh.evidence) text += "  " + Printable(line) + "\n";
  for (const Rank& rank : timeline.ranks) {
    const pb::DigestHead& head = rank.head();
    absl::StrAppendFormat(&text, "%5d %8d %10s %10s %10s %5s\n", rank.rank, head.kernels(),
                          FormatDuration(head.last_end_ns() - head.first_start_ns()), FormatDuration(head.idle_ns()),
                          FormatDuration(head.compute_ns()),
                          FormatShare(Share(head.hidden_ns(), head.communication_ns())));
  }
  for (const pb::KernelTotal& total : timeline.ranks.front().head().kernel_totals()) {
    text += Printable(Demangle(timeline.ranks.front().name(total.name()))).substr(0, 100) + "\n";
  }
  for (const std::string& line : timeline.warnings) text += "Warning: " + Printable(line) + "\n";
  return text;
}

}  // namespace ndtrace
