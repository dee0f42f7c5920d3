#pragma once

// Puts the conclusions of a report or a diff into words, once for all formats. A finding, measurement or warning that
// has no wording of its own in sentences.cc gets a general one, made of its name and its values.

#include <string>
#include <vector>

#include "daemon/analysis/diff.h"
#include "daemon/analysis/report.h"

namespace ndtrace {

// The most important sentence comes first, and there is always one.
std::vector<std::string> VerdictSentences(const Timeline& timeline, const Report& report);

std::string FindingSummary(const Timeline& timeline, const Finding& finding);
// "slow_gpu on rank 5: fixing it saves 21% of the mean step", and the rest of the summary.
std::string FindingTitle(const Finding& finding);
std::string FaultSentence(const Timeline& timeline, const Finding& finding);
std::vector<std::string> EvidenceLines(const Timeline& timeline, const Report& report, const Finding& finding);

std::string CopiesSentence(const Report& report);
// The report must have a theoretical bubble.
std::string BubbleSentence(const Report& report);
// The replay must have no doubt.
std::string WhatIfSentence(const Timeline& timeline, const WhatIf& what_if);
// The name of the cost that grew most in an outlier step.
std::string GrownCost(const StepReport& outlier);
// One for each kind of interlude, and one for the steps that are left out because of them.
std::vector<std::string> InterludeSentences(const Report& report);

// The timeline's warnings, then the detectors'.
std::vector<std::string> WarningSentences(const Timeline& timeline, const Report& report);

std::vector<std::string> NotCheckedSentences(const Report& report);

// Why the replay gives no figures. It must have a doubt.
std::string DoubtSentence(const WhatIf& what_if);

std::string DiffSummary(const Diff& diff);
std::vector<std::string> WarningSentences(const Diff& diff);

}  // namespace ndtrace
