#pragma once

#include "daemon/output/export/rank_exporter.h"

namespace ndtrace {

// Writes a rank's counters for the time that the scope shows of it. A running total becomes its rise in a second, and
// one that never rises is left out.
void WriteCounterTracks(const ExportContext& context, const Rank& rank, TrackWriter::TrackGroup& group);

}  // namespace ndtrace
