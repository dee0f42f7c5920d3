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
    double growth_share() const { return Share(growth_ns(), before_ns); }
  };
  // The durations of one kind of step or, with no steps, of the recording.
  struct Times {
    enum Outcome : uint8_t {
      kWithinNoise,  // The steps' own variation could explain any change.
      kShifted,      // The median changed.
      kTail,         // The mean changed far more, through several long steps.
      kOneStep,      // It changed through one alone.
    };

    StepKind kind = StepKind::kTrain;
    Change median, mean, p99;
    Outcome outcome = kWithinNoise;
  };
  struct Setting {
    std::string name;
    std::string before;  // Empty if it was not set. Values that differ among the ranks are all listed.
    std::string after;
  };

  enum Unit : uint8_t { kStep, kRecording, kMismatched };  // The last means that only one capture has steps.

  Unit unit = kStep;
  Times step;                // Over all kinds of step.
  std::vector<Times> kinds;  // Those that both captures have, if either has several.
  // Findings that only one capture has. Those of one kind on the same ranks count as the same.
  std::vector<Finding> findings_gone, findings_new;
  bool overlap_changed = false;
  double overlap_before = 0;
  double overlap_after = 0;
  std::vector<Change> costs, phases, kernels;  // Largest first. Costs go by their keys in JSON; kernels are demangled.
  std::vector<Setting> settings;
  std::vector<std::string> warnings_before, warnings_after;
};

struct Analysed {
  const Timeline& timeline;
  const Report& report;
};

Diff Compare(const Analysed& before, const Analysed& after);

}  // namespace ndtrace
