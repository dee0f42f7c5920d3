#pragma once

// Prints the daemon's replies, as text or JSON.

#include <string>

#include "daemon/store/download.h"
#include "proto/control.pb.h"

namespace ndtrace {

std::string FormatFailedHosts(const FailedHosts& hosts);
std::string OnOneLine(const std::string& json);
std::string FormatJobs(const pb::JobsReply& reply, bool json);
std::string FormatStatus(const pb::StatusReply& reply, bool json);
std::string FormatStart(const pb::StartRequest& request, const pb::StartReply& reply, bool json);
// For how long no rank has enqueued an NCCL operation, if `hang` would call that a silence; otherwise 0.
int64_t UnusualSilenceNs(const pb::StatusReply& reply);

}  // namespace ndtrace
