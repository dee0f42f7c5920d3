#include "daemon/output/export/canvas.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace ndtrace {

uint32_t Canvas::Name(std::string_view text) {
  const auto [entry, is_new] = names_.try_emplace(absl::string_view(text.data(), text.size()), names_.size() + 1);
  if (is_new) sink_.DefineName(entry->second, text.empty() ? "(no name)" : Printable(text));
  return entry->second;
}

uint32_t Canvas::KernelName(const std::string& symbol) {
  uint32_t& id = symbols_[symbol];
  if (id == 0) id = Name(Demangle(symbol));
  return id;
}

void Canvas::Draw(Row& row, Slice slice) {
  slice.duration_ns = std::max<int64_t>(slice.duration_ns, 0);
  DrawInLane(row, row.lanes.Place(slice.start_ns, slice.start_ns + slice.duration_ns), slice);
}

void Canvas::DrawInLane(Row& row, size_t lane, Slice slice) {
  times_.Add(slice.start_ns);
  times_.Add(slice.start_ns + slice.duration_ns);
  if (slice.start_ns < origin_ns_ || full()) return;
  while (row.lane_ids.size() <= lane) {
    if (!std::exchange(row.section.defined, true)) sink_.DefineSection(row.section);
    sink_.DefineLane({++lanes_, &row.section, row.order, row.name, row.lane_ids.size()});
    row.lane_ids.push_back(lanes_);
  }
  slices_ += 1 + slice.part_count;
  slice.start_ns -= origin_ns_;
  if (slice.part_count == 0) return sink_.Add(row.lane_ids[lane], slice);
  std::array<Slice, 2> parts;
  for (size_t i = 0; i < slice.part_count; ++i) {
    parts.at(i) = slice.parts[i];
    parts.at(i).start_ns -= origin_ns_;
  }
  slice.parts = parts.data();
  sink_.Add(row.lane_ids[lane], slice);
}

}  // namespace ndtrace
