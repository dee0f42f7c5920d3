#pragma once

#include <string>
#include <vector>

#include "daemon/analysis/report.h"

namespace ndtrace {

// What differs between two captures. Times are for one GPU in one step, as in a Report.
struct Diff {
  struct Change {
    std::string name;
    double before_ns = 0;
    double after_ns = 0;

    double growth_ns() const { return after_ns - before_ns; }
  };
  struct Setting {
    std::string name;
    std::string before;  // Empty if it was not set. Values that differ among the ranks are all listed.
    std::string after;
  };

  enum Unit : uint8_t { kStep, kRecording, kMismatched };  // The last means that only one capture has steps.

  Unit unit = kStep;
  Change step;
  double step_change = 0;     // The size of the change as a share of the earlier step.
  bool within_noise = false;  // The steps' own variation could explain it.
  bool overlap_changed = false;
  double overlap_before = 0;
  double overlap_after = 0;
  std::vector<Change> costs, phases, kernels;  // Largest change first. Kernels' names are demangled.
  std::vector<Setting> settings;
  std::vector<std::string> warnings_before, warnings_after;
};

struct Analysed {
  const Timeline& timeline;
  const Report& report;
};

Diff Compare(const Analysed& before, const Analysed& after);

}  // namespace ndtrace
