#include "daemon/analysis/breakdown.h"

#include <algorithm>

#include "base/statistics.h"

namespace ndtrace {

void Breakdown::Add(const Breakdown& other, double weight) {
  for (const auto field : {&Breakdown::compute, &Breakdown::bubble, &Breakdown::idle_host, &Breakdown::idle_stream}) {
    this->*field += weight * other.*field;
  }
  for (const auto field : {&Breakdown::transfer, &Breakdown::wait, &Breakdown::hidden}) {
    for (size_t axis = 0; axis < transfer.size(); ++axis) (this->*field)[axis] += weight * (other.*field)[axis];
  }
}

void Breakdown::AddSpan(const Timeline& timeline, int rank, const Span& span, const SpanLabel& label) {
  compute += span.busy_ns;
  idle_host += span.idle_host_ns;
  idle_stream += span.idle_stream_ns;
  if (!span.communicates()) return;
  hidden[label.axis] += span.hidden_ns;
  // The transfer comes last, so it has the exposed tail. Where the rest of the exposed time lies is not recorded.
  const int64_t tail_ns = std::min(span.exposed_tail_ns, span.exposed_ns), head_ns = span.duration_ns - tail_ns;
  const double waited = std::max<int64_t>(label.wait_ns - head_ns, 0) +
                        (span.exposed_ns - tail_ns) * Share(std::min(label.wait_ns, head_ns), head_ns);
  transfer[label.axis] += span.exposed_ns - waited;
  const Mesh& mesh = timeline.mesh;
  const bool other_stage = mesh.size(kPp) > 1 && label.waited_for >= 0 &&
                           mesh.Coordinate(timeline.ranks[label.waited_for].rank, kPp) != mesh.Coordinate(rank, kPp);
  (other_stage ? bubble : wait[label.axis]) += waited;
}

}  // namespace ndtrace
