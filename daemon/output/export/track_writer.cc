#include "daemon/output/export/track_writer.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace ndtrace {
namespace {

constexpr size_t kSearchedLanes = 16;
// Perfetto v47 drops what is nested 255 deep.
constexpr size_t kDeepestNesting = 128;

}  // namespace

size_t Lanes::Place(int64_t start_ns, int64_t end_ns) {
  for (size_t lane = 0; lane < kSearchedLanes; ++lane) {
    if (lane == open_.size()) open_.emplace_back();
    std::vector<int64_t>& ends = open_[lane];
    while (!ends.empty() && ends.back() <= start_ns) ends.pop_back();
    if (ends.empty() || (nest_ && end_ns <= ends.back() && ends.size() < kDeepestNesting)) {
      ends.push_back(end_ns);
      return lane;
    }
  }
  size_t lane = kSearchedLanes + spare_.size();
  if (!spare_.empty() && spare_.top().first <= start_ns) {
    lane = spare_.top().second;
    spare_.pop();
  }
  spare_.emplace(end_ns, lane);
  return lane;
}

uint32_t TrackWriter::InternName(std::string_view text) {
  const auto [entry, is_new] = names_.try_emplace(absl::string_view(text.data(), text.size()), names_.size() + 1);
  if (is_new) sink_.DefineName(entry->second, text.empty() ? "(no name)" : Printable(text));
  return entry->second;
}

uint32_t TrackWriter::InternKernelName(const std::string& symbol) {
  uint32_t& id = symbols_[symbol];
  if (id == 0) id = InternName(Demangle(symbol));
  return id;
}

void TrackWriter::AddSlice(Track& track, Slice slice) {
  slice.duration_ns = std::max<int64_t>(slice.duration_ns, 0);
  AddToLane(track, track.lanes.Place(slice.start_ns, slice.start_ns + slice.duration_ns), slice);
}

void TrackWriter::AddCounter(TrackGroup& group, std::string_view name, std::vector<CounterPoint> points) {
  if (points.empty() || full()) return;
  if (!std::exchange(group.defined, true)) sink_.DefineGroup(group);
  for (CounterPoint& point : points) point.time_ns = std::max<int64_t>(point.time_ns, origin_ns_) - origin_ns_;
  sink_.AddCounter(sequence_.Id(++counters_), group, name, points);
}

void TrackWriter::AddToLane(Track& track, size_t lane, Slice slice) {
  times_.Add(slice.start_ns);
  times_.Add(slice.start_ns + slice.duration_ns);
  if (slice.start_ns < origin_ns_ || full()) return;
  while (track.lane_ids.size() <= lane) {
    if (!std::exchange(track.group.defined, true)) sink_.DefineGroup(track.group);
    const auto id = static_cast<uint32_t>(sequence_.Id(++lanes_));
    sink_.DefineLane({id, &track.group, track.order, track.name, track.lane_ids.size()});
    track.lane_ids.push_back(id);
  }
  slices_ += 1 + slice.child_count;
  slice.start_ns -= origin_ns_;
  if (slice.child_count == 0) return sink_.Add(track.lane_ids[lane], slice);
  std::array<Slice, 2> children;
  for (size_t i = 0; i < slice.child_count; ++i) {
    children.at(i) = slice.children[i];
    children.at(i).start_ns -= origin_ns_;
  }
  slice.children = children.data();
  sink_.Add(track.lane_ids[lane], slice);
}

}  // namespace ndtrace
