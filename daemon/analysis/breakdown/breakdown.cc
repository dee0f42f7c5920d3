#include "daemon/analysis/breakdown/breakdown.h"

namespace ndtrace {

void Breakdown::Add(const Breakdown& other, double weight) {
  for (const auto field : {&Breakdown::compute, &Breakdown::bubble, &Breakdown::idle_host, &Breakdown::idle_stream,
                           &Breakdown::copy, &Breakdown::to_host_bytes, &Breakdown::to_device_bytes}) {
    this->*field += weight * other.*field;
  }
  for (const auto field : {&Breakdown::transfer, &Breakdown::wait, &Breakdown::hidden}) {
    for (size_t axis = 0; axis < transfer.size(); ++axis) (this->*field)[axis] += weight * (other.*field)[axis];
  }
}

ExposedTime DivideExposedTime(const Timeline& timeline, size_t index, const Span& span, const SpanLabel& label) {
  if (label.wait_ns == 0) return {};
  return {span.ExposedWaitNs(label.wait_ns),
          label.waited_for >= 0 && timeline.stages[label.waited_for] != timeline.stages[index]};
}

void Breakdown::AddSpan(const Span& span, Axis axis, ExposedTime exposed) {
  compute += span.busy_ns;
  idle_host += span.idle_host_ns;
  idle_stream += span.idle_stream_ns;
  copy += span.copy_ns;
  to_host_bytes += span.to_host_bytes;
  to_device_bytes += span.to_device_bytes;
  if (!span.communicates()) return;
  hidden[axis] += span.hidden_ns;
  transfer[axis] += span.exposed_ns - exposed.waited_ns;
  (exposed.for_other_stage ? bubble : wait[axis]) += exposed.waited_ns;
}

}  // namespace ndtrace
