#pragma once

// What the walk over a timeline draws, and the formats that write it down.
//
// A trace is a list of sections (one a rank, for instance). A section has rows, and a row has as many lanes as its
// slices need. Slices of one lane never overlap in part, and those with a duration arrive in order of their start.

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "daemon/output/export/trace_file.h"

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
  };
  static constexpr std::array<std::string_view, kNote + 1> kCategoryNames = {
      "kernel", "nccl", "copy", "memset", "launch", "api", "phase", "step", "range", "host_range", "overview", "note"};

  struct Argument {
    std::string_view key;  // A literal of letters and underscores.
    // Nothing stands for "unknown". Text is printable, and numbers are finite.
    std::variant<std::monostate, bool, int64_t, double, std::string_view> value;
  };

  struct Communicator {
    std::string hash;          // In hexadecimal.
    std::vector<int> members;  // Those that are known, as global ranks.
    std::string member_list;   // The same, as "0-3,8".
  };

  struct Operation {
    std::string_view function;
    uint64_t bytes;
    uint64_t sequence;
    const Communicator* communicator;  // Null if unknown.
    int peer;                          // -1 if there is none or it is unknown.
    std::string_view algorithm;
    std::string_view protocol;
  };

  int64_t start_ns;  // From the trace's origin; never negative.
  int64_t duration_ns;
  uint32_t name;
  Category category;
  std::span<const Argument> arguments;
  std::span<const Operation> operations;
  // An arrow is drawn where one slice names an id as leaving and another as arriving, which must not end before the
  // first begins. The two may come in either order, and an id without its counterpart draws nothing.
  std::span<const uint64_t> arrows_leaving;
  std::span<const uint64_t> arrows_arriving;
  // Slices within this one, in order.
  const Slice* parts = nullptr;
  size_t part_count = 0;
};

// All text that a sink is given is printable. Ids count from 1, and each is defined before it is used.
class Sink {
 public:
  struct Section {
    uint32_t order;  // Unique, and from 1. Names sort in the same order.
    std::string name;
    int rank = -1;
  };

  struct Lane {
    uint32_t id;
    const Section* section;
    int row_order;  // From 1 to 9; rows may share one.
    std::string_view row_name;
    size_t number;  // Within its row, from 0.
  };

  virtual ~Sink() = default;

  virtual void DefineName(uint32_t id, std::string_view text) = 0;
  virtual void DefineSection(const Section& section) = 0;
  virtual void DefineLane(const Lane& lane) = 0;
  virtual void Add(uint32_t lane, const Slice& slice) = 0;
  virtual void Finish() = 0;
};

std::unique_ptr<Sink> MakePerfettoSink(TraceFile& file);
std::unique_ptr<Sink> MakeJsonSink(TraceFile& file);

}  // namespace ndtrace
