#pragma once

#include <vector>

#include "daemon/import/trace.h"

namespace ndtrace {

// Removes the activities and launches whose times cannot be true, and returns the activities. A trace does not say when
// it was recorded, so the bulk of its events tell. An activity with a negative start is one that had no time.
// The rank's launches must be sorted by correlation.
std::vector<Activity> RemoveWildEvents(RankTrace& rank, CountedNotes& notes);

}  // namespace ndtrace
