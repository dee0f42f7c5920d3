#pragma once

#include <array>
#include <cstdint>
#include <numeric>

#include "daemon/timeline/timeline.h"

namespace ndtrace {

using ByAxis = std::array<double, kAxisCount + 1>;  // The last is for communicators on no axis.

inline double Sum(const ByAxis& values) { return std::reduce(values.begin(), values.end()); }

// How much of a span's exposed communication, which no compute overlaps, is waiting for a peer. The rest is transfer.
struct ExposedTime {
  double waited_ns = 0;
  bool for_other_stage = false;
};
ExposedTime DivideExposedTime(const Timeline& timeline, size_t index, const Span& span, const SpanLabel& label);

// Where a GPU's time goes, in nanoseconds. Apart from `hidden`, the times count each instant once.
struct Breakdown {
  double compute = 0;
  // These two are exposed communication. A kernel that could not be matched counts as transfer.
  ByAxis transfer{};
  ByAxis wait{};
  double bubble = 0;         // Waiting for another pipeline stage, which is not counted in `wait`.
  double idle_host = 0;      // The host had not launched the next work.
  double idle_stream = 0;    // It had, but the stream waited; or the launch is unknown.
  double copy = 0;           // Copies and memsets with no kernel beside them.
  ByAxis hidden{};           // Communication that compute overlaps.
  double to_host_bytes = 0;  // These two count all copies, whether exposed or not.
  double to_device_bytes = 0;

  double all_transfer() const { return Sum(transfer); }
  double all_wait() const { return Sum(wait); }
  double all_hidden() const { return Sum(hidden); }
  double exposed() const { return all_transfer() + all_wait(); }
  double total() const { return compute + exposed() + bubble + copy + idle_host + idle_stream; }

  void Add(const Breakdown& other, double weight = 1);
  void AddSpan(const Span& span, Axis axis, ExposedTime exposed);
};

// A step's parts are numbered as the compute phases are. Transfers between stages belong to no pass, so they come last.
inline constexpr int kPipelinePart = static_cast<int>(Phase::kOptimizer) + 1;
inline constexpr std::array<const char*, kPipelinePart + 1> kPartNames = {"other", "forward", "backward", "optimizer",
                                                                          "pipeline"};
using PartBreakdowns = std::array<Breakdown, kPartNames.size()>;

}  // namespace ndtrace
