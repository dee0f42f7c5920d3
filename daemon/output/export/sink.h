#pragma once

// The slices of an exported trace, and the interface of the formats that encode them.
//
// A trace is a list of track groups, such as one for each rank. A track has as many lanes as its slices need, and the
// viewer shows those together. Slices of one lane never overlap in part, and those with a duration arrive in order of
// their start.

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/ranks.h"
#include "daemon/output/export/trace_buffer.h"

namespace ndtrace {

struct Slice {
  enum Category : uint8_t {
    kKernel,
    kNccl,
    kCopy,
    kMemset,
    kLaunch,
    kApi,
    kPhase,
    kStep,
    kRange,
    kHostRange,
    kOverview,
    kNote,
    kPython,
  };
  static constexpr std::array<std::string_view, kPython + 1> kCategoryNames = {
      "kernel", "nccl",  "copy",       "memset",   "launch", "api",   "phase",
      "step",   "range", "host_range", "overview", "note",   "python"};

  struct Argument {
    std::string_view key;  // A literal of letters and underscores.
    // Nothing stands for "unknown". Text is printable, and numbers are finite.
    std::variant<std::monostate, bool, int64_t, double, std::string_view> value;
  };

  struct Communicator {
    std::string hash;                 // In hexadecimal.
    std::vector<GlobalRank> members;  // Those that are known, as global ranks.
    std::string member_list;          // The same, as "0-3,8".
  };

  struct Operation {
    std::string_view function;
    uint64_t bytes;
    uint64_t sequence;
    const Communicator* communicator;  // Null if unknown.
    GlobalRank peer;                   // kNoRank if there is none or it is unknown.
    std::string_view algorithm;
    std::string_view protocol;
  };

  int64_t start_ns;  // From the trace's origin; never negative.
  int64_t duration_ns;
  uint32_t name;
  Category category;
  std::span<const Argument> arguments;
  std::span<const Operation> operations;
  // A flow joins a slice that has its id in flows_out to one that has it in flows_in, which must not end before the
  // first begins. The two may come in either order, and an id without its counterpart draws nothing.
  std::span<const uint64_t> flows_out;
  std::span<const uint64_t> flows_in;
  // The slices nested in this one, in order.
  const Slice* children = nullptr;
  size_t child_count = 0;
};

// A counter has this value from this time on.
struct CounterPoint {
  int64_t time_ns;
  double value;  // Finite.
};

// A trace in Perfetto's format may have several sequences of packets, each written by a thread and a sink of its own.
struct TraceSequence {
  uint32_t index = 0;
  uint32_t count = 1;

  // An id that is unique in the trace, for the sequence's `number`th of a kind.
  uint64_t Id(uint64_t number) const { return number * count + index; }
};

// All text that a sink is given is printable. Ids are above 0, and each is defined before it is used.
class Sink {
 public:
  struct TrackGroup {
    uint32_t order;  // Unique, and from 1. Names sort in the same order.
    std::string name;
    GlobalRank rank = kNoRank;
  };

  struct Lane {
    uint32_t id;
    const TrackGroup* group;
    int track_order;  // From 1 to 9; tracks may share one.
    std::string_view track_name;
    size_t number;  // Within its track, from 0.
  };

  virtual ~Sink() = default;

  virtual void DefineName(uint32_t id, std::string_view text) = 0;
  virtual void DefineGroup(const TrackGroup& group) = 0;
  virtual void DefineLane(const Lane& lane) = 0;
  virtual void Add(uint32_t lane, const Slice& slice) = 0;
  // `number` is unique in the trace.
  virtual void AddCounter(uint32_t number, const TrackGroup& group, std::string_view name,
                          std::span<const CounterPoint> points) = 0;
  virtual void Finish() = 0;
};

std::unique_ptr<Sink> MakePerfettoSink(TraceBuffer& file, TraceSequence sequence);
std::unique_ptr<Sink> MakeJsonSink(TraceBuffer& file);

}  // namespace ndtrace
