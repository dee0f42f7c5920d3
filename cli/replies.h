#pragma once

// Prints the daemon's replies, as text or JSON.

#include <map>
#include <string>
#include <vector>

#include "proto/control.pb.h"

namespace ndtrace {

// Hosts by their problem.
using FailedHosts = std::map<std::string, std::vector<std::string>>;

std::string FormatFailedHosts(const FailedHosts& hosts);
std::string FormatJobs(const pb::JobsReply& reply, bool json);
std::string FormatStatus(const pb::StatusReply& reply, bool json);
std::string FormatStart(const pb::StartRequest& request, const pb::StartReply& reply, bool json);

}  // namespace ndtrace
