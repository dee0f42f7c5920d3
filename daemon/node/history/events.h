#pragma once

// Makes events, and decides what they change in a job's record.

#include <string>

#include "daemon/analysis/hang/hang.h"
#include "daemon/analysis/report.h"
#include "proto/counters.pb.h"
#include "proto/history.pb.h"

namespace ndtrace {

inline constexpr int kMaxCulprits = 16;
inline constexpr int kMaxEventsOfAJob = 100;

pb::Event DeviceEvent(const pb::HardwareEvent& hardware, const std::string& host);

// None of these has a host or a time yet. Those are set by whoever announces it.
pb::Event StallEvent(const Hang& hang);
pb::Event SlowdownEvent(int64_t usual_ns, int64_t step_ns);
pb::Event StragglerEvent(const pb::StragglerCheck& check);
pb::Event RecoveryEvent(const pb::Event& ended);
pb::Events FindingEvents(const Timeline& timeline, const Report& report);

// The job's stall, slowdown or straggler that has not ended, or null.
const pb::Event* OpenEvent(const pb::JobCondition& condition, pb::Event::Kind kind);

// Whether the event tells more than the record does. A slowdown must exceed the open one by the share `threshold`.
bool IsNews(const pb::JobRecord& record, const pb::Event& event, double threshold);
// Adds the event, cut to size, unless the record has it, and opens or ends what it is about.
void AddEvent(pb::Event event, pb::JobRecord& record);

}  // namespace ndtrace
