#pragma once

// One GPU of one process, reduced to what a timeline needs. It knows nothing of other ranks.

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/ranks.h"
#include "base/statistics.h"
#include "daemon/store/kernel_kinds.h"
#include "daemon/store/process_reader.h"
#include "proto/columns.h"
#include "proto/digest.pb.h"

namespace ndtrace {

// One communication kernel, or a run of other work that one thread launched. A run ends at a communication kernel, at
// the edge of a range, where the thread paused, and after a copy to the host, for which the thread usually waits.
//
// Each instant between a GPU's first and last activity is counted once: in the busy_ns of a compute span, else in the
// exposed_ns of a communication span, else in a span's copy_ns, else in the idle time of the span that ends the gap.
struct Span {
  enum Kind : uint8_t { kCompute, kOptimizer, kCommunication };
  enum Flag : uint8_t {
    kAutograd = 1,
    kInGraph = 2,
    kUnfinished = 4,    // It holds work that had not ended, and its times say only when that was noticed.
    kBeginsRepeat = 8,  // The sequence of kernel names begins a repetition here,
    kEndsRepeat = 16,   // and ends one.
  };

  int64_t start_ns = 0;
  int64_t duration_ns = 0;
  int64_t launch_ns = 0;        // Of its first activity; 0 if unknown.
  int64_t busy_ns = 0;          // Compute: its share of the union of all compute kernels.
  int64_t hidden_ns = 0;        // Communication: how much of this kernel compute covers,
  int64_t exposed_ns = 0;       // its share of the time with communication and no compute,
  int64_t exposed_tail_ns = 0;  // and how long it ran on after the last compute beside it.
  int64_t idle_host_ns = 0;     // The GPU had nothing to run, because this work had not been launched.
  int64_t idle_stream_ns = 0;   // The GPU ran nothing although it had been, or its launch is unknown.
  int64_t launch_delay_ns = 0;  // From launch to start, summed over its kernels.
  int64_t copy_ns = 0;  // Copies and memsets with no kernel beside them. Digests before method 3 lack these three.
  uint64_t to_host_bytes = 0;
  uint64_t to_device_bytes = 0;
  uint64_t blocks = 0;          // Thread blocks of its kernels: a measure of the work asked for.
  int64_t wait_ns = 0;          // In a summary, for operations that were matched on their host.
  int64_t exposed_wait_ns = 0;  // Of merged ones, the part of that which no compute overlaps.
  uint32_t merged = 0;          // In a summary, how many more of the digest's spans this one stands for.
  uint32_t kernels = 0;         // 0 if it has only copies.
  uint32_t thread = 0;
  uint32_t stream = 0;  // Of its first kernel.
  uint32_t name = 0;    // Of its first kernel.
  uint8_t kind = kCompute;
  uint8_t flags = 0;

  int64_t end_ns() const { return start_ns + duration_ns; }
  uint64_t count() const { return uint64_t{1} + merged; }
  bool communicates() const { return kind == kCommunication; }
  bool has(Flag flag) const { return (flags & flag) != 0; }
  bool mostly_hidden() const { return 2 * hidden_ns > duration_ns; }
  // How much of its exposed time is waiting, if it began with a wait of `waited_ns`. A merged span has that stored.
  double ExposedWaitNs(int64_t waited_ns) const {
    if (merged > 0) return static_cast<double>(std::min(exposed_wait_ns, exposed_ns));
    // The transfer comes last, so it has the exposed tail. Where the rest of the exposed time lies is not recorded.
    const int64_t tail_ns = std::min(exposed_tail_ns, exposed_ns), head_ns = duration_ns - tail_ns;
    return std::max<int64_t>(waited_ns - head_ns, 0) +
           (exposed_ns - tail_ns) * Share(std::min(waited_ns, head_ns), head_ns);
  }

  using Self = Span;
  using Columns = pb::Spans;
  static void Visit(auto& columns, auto visit) {
    NDT_DELTA_COLUMN(start_ns);
    NDT_COLUMN(duration_ns);
    NDT_DELTA_COLUMN(launch_ns);
    NDT_COLUMN(busy_ns);
    NDT_COLUMN(hidden_ns);
    NDT_COLUMN(exposed_ns);
    NDT_COLUMN(exposed_tail_ns);
    NDT_COLUMN(idle_host_ns);
    NDT_COLUMN(idle_stream_ns);
    NDT_COLUMN(launch_delay_ns);
    NDT_COLUMN(blocks);
    NDT_COLUMN(kernels);
    NDT_COLUMN(thread);
    NDT_COLUMN(stream);
    NDT_COLUMN(name);
    NDT_COLUMN(kind);
    NDT_COLUMN(flags);
    NDT_COLUMN(copy_ns);
    NDT_COLUMN(to_host_bytes);
    NDT_COLUMN(to_device_bytes);
    NDT_COLUMN(merged);
    NDT_COLUMN(wait_ns);
    NDT_COLUMN(exposed_wait_ns);
  }
};

// The kind of the span that holds such a kernel.
constexpr Span::Kind SpanKindOf(KernelKind kind) {
  if (kind == KernelKind::kCommunication) return Span::kCommunication;
  return kind == KernelKind::kOptimizer ? Span::kOptimizer : Span::kCompute;
}

// An NCCL operation that ran in a span's kernel. Its peers have the same communicator, function, lane and sequence.
struct SpanOperation {
  // Lanes are separate numberings. Each captured operation has its own, in which the sequence counts replays.
  enum Lane : uint32_t { kPlain, kReplayed, kCallOnly, kUnnumbered, kFirstCaptured };
  enum Flag : uint8_t {
    kBarrier = 1,
    kNotBarrier = 2,
    kInferredKernel = 4,  // Tied to its kernel by order or time, not by an id.
    kLocalSequence = 8,   // As OPERATION_LOCAL_SEQUENCE.
    kMatchedOnHost = 16,  // In a summary. It has no number, and its span has its wait.
  };

  uint64_t sequence = 0;
  uint64_t bytes = 0;
  uint32_t span = 0;
  uint32_t communicator = 0;
  uint32_t lane = kPlain;
  int32_t peer = -1;
  uint8_t function = 0;
  uint8_t element_bytes = 0;
  uint8_t algorithm = 0;
  uint8_t protocol = 0;
  uint8_t flags = 0;

  bool has(Flag flag) const { return (flags & flag) != 0; }
  CommRank peer_rank() const { return CommRank{peer}; }
  // Below this size are losses, norms, shapes and barriers, which say nothing of how the model is split.
  bool large() const { return bytes >= 2048; }

  using Self = SpanOperation;
  using Columns = pb::SpanOperations;
  static void Visit(auto& columns, auto visit) {
    NDT_DELTA_COLUMN(span);
    NDT_COLUMN(communicator);
    NDT_COLUMN(lane);
    NDT_COLUMN(sequence);
    NDT_COLUMN(bytes);
    NDT_COLUMN(peer);
    NDT_COLUMN(function);
    NDT_COLUMN(element_bytes);
    NDT_COLUMN(algorithm);
    NDT_COLUMN(protocol);
    NDT_COLUMN(flags);
  }
};

struct DigestRange : Range {
  using Self = DigestRange;
  using Columns = pb::DigestRanges;
  static void Visit(auto& columns, auto visit) {
    NDT_DELTA_COLUMN(begin_ns);
    NDT_COLUMN(duration_ns);
    NDT_COLUMN(thread);
    NDT_COLUMN(name);
    NDT_COLUMN(open);
  }
};

struct Digest {
  pb::DigestHead head;
  std::vector<Span> spans;                // In order of launch.
  std::vector<SpanOperation> operations;  // By span.
  std::vector<DigestRange> ranges;        // By beginning, outer ones first.
  std::vector<std::string> range_names;
  // Samples, and the call sites of communication spans, by time. Only a digest that is being made has them here.
  std::vector<pb::StackSamples> stacks;
};

// One digest for each GPU that ran a kernel, or a single empty one.
std::vector<Digest> BuildDigests(ProcessReader& reader, const CommunicationNames& names);

// The same from records in memory. The heads lack what only a reader knows: the window, tallies and warnings.
using WorkSource = std::function<void(const std::function<void(std::span<const Work>)>&)>;
std::vector<Digest> BuildDigests(const Definitions& definitions, const Ledger& ledger, const WorkSource& read_work,
                                 const CommunicationNames& names);

}  // namespace ndtrace
