#pragma once

// What a `run` does as one of several, each on a node of its own, that write into one folder.

#include <filesystem>
#include <string>

#include "proto/capture.pb.h"

namespace ndtrace {

// See Manifest.launch.
std::string LaunchName();

// Whether the run that has just finished the part `own` is the one to print a report. If it is, this first gives the
// other nodes a few seconds to finish theirs.
bool AwaitTurnToReport(const std::filesystem::path& folder, const pb::Manifest& own);

}  // namespace ndtrace
