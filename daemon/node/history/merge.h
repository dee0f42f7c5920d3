#pragma once

#include <functional>
#include <string>
#include <vector>

#include "proto/history.pb.h"

namespace ndtrace {

// Takes the records out of the hosts' answers, and joins those of each attempt. Hosts number attempts by themselves, so
// records are joined if they have the same owner, name and world size, overlap in time, and share no rank.
// The times must be on one clock. The result is oldest first, and has its outcomes.
std::vector<pb::JobRecord> MergeJobRecords(google::protobuf::RepeatedPtrField<pb::HostHistory>& hosts);

// Adds to each of the record's times what `shift_ns` gives for the host that noted it.
void ShiftWallTimes(const std::string& host, const std::function<int64_t(const std::string&)>& shift_ns,
                    pb::JobRecord& record);

}  // namespace ndtrace
