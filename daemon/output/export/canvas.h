#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/output/export/lanes.h"
#include "daemon/output/export/sink.h"
#include "proto/records.h"

namespace ndtrace {

// Stands between the walk and a sink: numbers names, gives slices their lanes, and defines only what is used.
class Canvas {
 public:
  struct Section : Sink::Section {
    bool defined = false;
  };

  struct Row {
    Row(Section& section, int order, std::string name, bool nest = false)
        : section(section), order(order), name(std::move(name)), lanes(nest) {}

    Section& section;
    int order;
    std::string name;
    Lanes lanes;
    std::vector<uint32_t> lane_ids;
  };

  // `origin_ns` is the job time that becomes 0.
  Canvas(Sink& sink, const TraceFile& file, int64_t origin_ns, uint64_t max_bytes)
      : sink_(sink), file_(file), origin_ns_(origin_ns), max_bytes_(max_bytes) {}

  // Any bytes will do.
  uint32_t Name(std::string_view text);
  uint32_t KernelName(const std::string& symbol);

  // Takes a slice on job time, with at most two parts. Once full(), or before the origin, it only notes the time.
  void Draw(Row& row, Slice slice);
  // For slices of no duration, which may come in any order.
  void Mark(Row& row, const Slice& slice) { DrawInLane(row, 0, slice); }

  uint64_t NewArrow() { return ++arrows_; }

  bool full() const { return file_.size() > max_bytes_ || !file_.status().ok(); }
  const TimeRange& times() const { return times_; }
  uint64_t slices() const { return slices_; }

 private:
  void DrawInLane(Row& row, size_t lane, Slice slice);

  Sink& sink_;
  const TraceFile& file_;
  int64_t origin_ns_;
  uint64_t max_bytes_;
  absl::flat_hash_map<std::string, uint32_t> names_;
  absl::flat_hash_map<std::string, uint32_t> symbols_;
  uint32_t lanes_ = 0;
  uint64_t arrows_ = 0;
  uint64_t slices_ = 0;
  TimeRange times_;
};

}  // namespace ndtrace
