#pragma once

#include <cstdint>
#include <functional>
#include <queue>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/output/export/sink.h"
#include "proto/records.h"

namespace ndtrace {

// Spreads slices over lanes so that none overlaps another of its lane in part: viewers keep a stack for each lane, and
// silently drop or misdraw such slices.
class Lanes {
 public:
  // Whether a slice may lie wholly within another. Slices must then come by start, the longest first.
  explicit Lanes(bool nest) : nest_(nest) {}

  // The slice's lane. Lanes are numbered in the order of their first use.
  size_t Place(int64_t start_ns, int64_t end_ns);

 private:
  using Spare = std::pair<int64_t, size_t>;  // A lane's end and number.

  bool nest_;
  // For each of the first few lanes, the ends of its open slices, outermost first.
  std::vector<std::vector<int64_t>> open_;
  // The other lanes hold no nested slices, so that finding one stays quick however many there are.
  std::priority_queue<Spare, std::vector<Spare>, std::greater<>> spare_;
};

// Passes slices to a sink. It interns their names, assigns their lanes, and defines each track when it is first used.
class TrackWriter {
 public:
  struct TrackGroup : Sink::TrackGroup {
    bool defined = false;
  };

  struct Track {
    Track(TrackGroup& group, int order, std::string name, bool nest = false)
        : group(group), order(order), name(std::move(name)), lanes(nest) {}

    TrackGroup& group;
    int order;
    std::string name;
    Lanes lanes;
    std::vector<uint32_t> lane_ids;
  };

  // `origin_ns` is the job time that becomes 0.
  TrackWriter(Sink& sink, const TraceBuffer& file, TraceSequence sequence, JobTime origin_ns, uint64_t max_bytes)
      : sink_(sink), file_(file), sequence_(sequence), origin_ns_(origin_ns), max_bytes_(max_bytes) {}

  // These accept any bytes, and make them printable.
  uint32_t InternName(std::string_view text);
  uint32_t InternKernelName(const std::string& symbol);

  // Takes a slice on job time, with at most two children. Once full(), or before the origin, it only notes the time.
  void AddSlice(Track& track, Slice slice);
  // For slices of no duration, which may come in any order.
  void AddInstant(Track& track, const Slice& slice) { AddToLane(track, 0, slice); }

  // Takes a whole counter track, on job time and with a printable name.
  void AddCounter(TrackGroup& group, std::string_view name, std::vector<CounterPoint> points);

  uint64_t NewFlowId() { return sequence_.Id(++flows_); }

  bool full() const { return file_.Passes(max_bytes_); }
  const TimeRange& times() const { return times_; }
  uint64_t slices() const { return slices_; }

 private:
  void AddToLane(Track& track, size_t lane, Slice slice);

  Sink& sink_;
  const TraceBuffer& file_;
  const TraceSequence sequence_;
  JobTime origin_ns_;
  uint64_t max_bytes_;
  absl::flat_hash_map<std::string, uint32_t> names_;
  absl::flat_hash_map<std::string, uint32_t> symbols_;
  uint32_t lanes_ = 0;
  uint32_t counters_ = 0;
  uint64_t flows_ = 0;
  uint64_t slices_ = 0;
  TimeRange times_;
};

}  // namespace ndtrace
