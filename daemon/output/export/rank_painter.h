#pragma once

// Draws one rank's rows.

#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "daemon/output/export/canvas.h"
#include "daemon/output/export/scope.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// What the ranks of one file share.
struct Painting {
  const Timeline& timeline;
  const Scope& scope;
  Canvas& canvas;
  absl::flat_hash_set<int> shown_ranks;  // Global.
  absl::node_hash_map<int, Slice::Communicator> communicators;
  absl::flat_hash_set<std::pair<size_t, uint64_t>> processes;  // Those whose host rows have been drawn.
};

class RankPainter {
 public:
  RankPainter(Painting& painting, size_t index, const RankTimeline& data, Canvas::Section& section);

  // The passes, on a row of a section that shows several ranks. Along dp and tp, that axis's communication too.
  void PaintOverview(Canvas::Section& overview, const std::string& name, Axis view);
  absl::Status Paint();

 private:
  // Rows, from the top.
  enum RowKind { kSteps = 1, kPasses, kCommunication, kRanges, kStream, kLaunches, kHostRanges, kApiCalls };

  // What kernels from segments and communication kernels from the digest have in common.
  struct Launched {
    int64_t time_ns;  // 0 if unknown.
    uint32_t thread;
    bool in_graph;
    int64_t work_end_ns;
  };

  Canvas::Row& RowOf(RowKind kind, uint32_t stream_or_thread = 0);
  bool Shows(int64_t start_ns, int64_t end_ns) const;
  bool ShowsStep(int step, int64_t start_ns) const;

  void PaintSteps();
  void PaintPasses();
  void PaintRanges();
  void PaintHostRanges();
  void PaintApiCalls(ProcessReader& reader);
  void PaintWork(ProcessReader& reader);
  void PaintCommunicationUntil(int64_t time_ns);
  void PaintCommunicationKernel(uint32_t span);
  void PaintCommunicationPhase(Canvas::Row& row, uint32_t span, Slice::Category category);
  // Draws the launch, and returns the id of its arrow or 0.
  uint64_t PaintLaunch(const Launched& launch);

  const Slice::Communicator* CommunicatorOf(int group);
  std::vector<uint64_t> ArrowsLeaving(uint32_t span) const;
  std::vector<uint64_t> ArrowsArriving(uint32_t span) const;

  Painting& painting_;
  Canvas& canvas_;
  const size_t index_;
  const Rank& rank_;
  const RankTimeline& data_;
  Canvas::Section& section_;
  const uint32_t launch_name_;
  std::vector<std::pair<int64_t, int64_t>> windows_;  // Of the chosen steps, in order.
  std::vector<Pass> passes_;                          // Those shown, by start,
  std::vector<uint32_t> communication_;               // and likewise the communication spans.
  size_t next_communication_ = 0;
  absl::node_hash_map<std::pair<int, uint32_t>, Canvas::Row> rows_;
  std::array<std::pair<uint32_t, Canvas::Row*>, kApiCalls + 1> last_rows_{};  // By kind.
  absl::flat_hash_set<std::pair<uint32_t, int64_t>> graph_launches_;
};

}  // namespace ndtrace
