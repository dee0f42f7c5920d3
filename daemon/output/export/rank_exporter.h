#pragma once

// Writes one rank's tracks.

#include <array>
#include <cstdint>
#include <future>
#include <optional>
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

// What the ranks of one sequence share.
struct ExportContext {
  const Timeline& timeline;
  const Scope& scope;
  TrackWriter& writer;
  const absl::flat_hash_set<GlobalRank>& shown_ranks;
  bool is_only_sequence;
  absl::node_hash_map<int, Slice::Communicator> communicators;
  TrackWriter::TrackGroup overview{};  // That of the latest rank.
};

// "step 3", or "step 0 (warm-up)".
std::string StepSliceName(const Timeline& timeline, int step);

class RankExporter {
 public:
  RankExporter(ExportContext& context, size_t index, TrackWriter::TrackGroup& group);

  // Has the passes also written to a group that shows several ranks, and along dp and tp that axis's communication.
  void AddOverview(TrackWriter::TrackGroup& overview, const std::string& name, Axis view);
  // It holds two stretches of the rank at a time.
  absl::Status WriteTracks(bool with_host);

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

  struct Overview {
    Axis view;
    TrackWriter::Track passes, communication;
  };

  // Makes the next stretch the current one, and writes all of it but its communication.
  void BeginStretch();
  std::vector<Pass> ChooseSlicesOfStretch();

  TrackWriter::Track& TrackOf(TrackKind kind, uint32_t stream_or_thread = 0);
  bool Shows(int64_t start_ns, int64_t end_ns) const;
  bool ShowsStep(int step, int64_t start_ns) const;

  void WriteSteps();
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
  const std::vector<RankStep> steps_;
  TrackWriter::TrackGroup& group_;
  const uint32_t launch_name_;
  std::vector<std::pair<int64_t, int64_t>> windows_;  // Of the chosen steps, in order.
  bool shows_host_ = false;
  std::optional<Overview> overview_;
  absl::Status status_;
  RankTimeline data_;                    // The current stretch,
  std::vector<uint32_t> communication_;  // and those of its communication spans that are shown, by start.
  int64_t host_ranges_until_ns_ = -kMaxTime;
  size_t next_communication_ = 0;
  Stacks stacks_;
  CallSiteIndex operation_sites_;
  absl::node_hash_map<std::pair<int, uint32_t>, TrackWriter::Track> tracks_;
  std::array<std::pair<uint32_t, TrackWriter::Track*>, kApiCalls + 1> last_tracks_{};  // By kind.
  absl::flat_hash_set<std::pair<uint32_t, int64_t>> graph_launches_;
  StretchReader stretches_;
  std::future<absl::StatusOr<RankTimeline>> next_stretch_;  // Last, so that it is waited for first.
};

}  // namespace ndtrace
