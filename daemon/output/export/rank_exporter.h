#pragma once

// Writes one rank's tracks.

#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "daemon/output/export/call_sites.h"
#include "daemon/output/export/scope.h"
#include "daemon/output/export/track_writer.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// What the ranks of one file share.
struct ExportContext {
  const Timeline& timeline;
  const Scope& scope;
  TrackWriter& writer;
  absl::flat_hash_set<GlobalRank> shown_ranks;
  absl::node_hash_map<int, Slice::Communicator> communicators;
  absl::flat_hash_set<std::pair<size_t, uint64_t>> processes;  // Those whose host tracks have been written.
};

// "step 3", or "step 0 (warm-up)".
std::string StepSliceName(const Timeline& timeline, int step);

class RankExporter {
 public:
  RankExporter(ExportContext& context, size_t index, const RankTimeline& data, TrackWriter::TrackGroup& group);

  // Writes the passes to a group that shows several ranks. Along dp and tp, it adds that axis's communication.
  void WriteOverview(TrackWriter::TrackGroup& overview, const std::string& name, Axis view);
  absl::Status WriteTracks();

 private:
  // Tracks, from the top.
  enum TrackKind { kSteps = 1, kPasses, kCommunication, kRanges, kStream, kLaunches, kHostRanges, kPython, kApiCalls };

  // What kernels from segments and communication kernels from the digest have in common.
  struct LaunchInfo {
    int64_t time_ns;  // 0 if unknown.
    uint32_t thread;
    bool in_graph;
    int64_t work_end_ns;
  };

  TrackWriter::Track& TrackOf(TrackKind kind, uint32_t stream_or_thread = 0);
  bool Shows(int64_t start_ns, int64_t end_ns) const;
  bool ShowsStep(int step, int64_t start_ns) const;

  void WriteSteps();
  void WritePasses();
  void WriteRanges();
  void WriteHostRanges();
  void WriteSamples();
  void WriteApiCalls(ProcessReader& reader);
  void WriteActivities(ProcessReader& reader);
  void WriteCommunicationUntil(int64_t time_ns);
  void WriteCommunicationKernel(uint32_t span);
  void WriteCommunicationPhase(TrackWriter::Track& track, uint32_t span, Slice::Category category);
  // Returns the id of the launch's flow, or 0.
  uint64_t WriteLaunch(const LaunchInfo& launch);

  const Slice::Communicator* CommunicatorOf(int group);
  std::vector<uint64_t> FlowsOut(uint32_t span) const;
  std::vector<uint64_t> FlowsIn(uint32_t span) const;

  ExportContext& context_;
  TrackWriter& writer_;
  const size_t index_;
  const Rank& rank_;
  const RankClock& clock_;
  const RankTimeline& data_;
  TrackWriter::TrackGroup& group_;
  const uint32_t launch_name_;
  std::vector<std::pair<int64_t, int64_t>> windows_;  // Of the chosen steps, in order.
  std::vector<Pass> passes_;                          // Those shown, by start,
  std::vector<uint32_t> communication_;               // and likewise the communication spans.
  size_t next_communication_ = 0;
  Stacks stacks_;
  CallSiteIndex operation_sites_;
  absl::node_hash_map<std::pair<int, uint32_t>, TrackWriter::Track> tracks_;
  std::array<std::pair<uint32_t, TrackWriter::Track*>, kApiCalls + 1> last_tracks_{};  // By kind.
  absl::flat_hash_set<std::pair<uint32_t, int64_t>> graph_launches_;
};

}  // namespace ndtrace
