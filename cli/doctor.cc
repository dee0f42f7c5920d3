#include <algorithm>
#include <iostream>

#include "base/status.h"
#include "cli/commands.h"
#include "cli/doctor/check.h"

namespace ndtrace {
namespace {

absl::StatusOr<pb::CheckReply> AskForChecks(const ControlOptions& options) {
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.runtime_dir));
  pb::JobsRequest request;
  request.set_all_hosts(options.job.hosts().empty());
  *request.mutable_hosts() = options.job.hosts();
  return client.Check(request);
}

}  // namespace

absl::StatusOr<int> RunDoctor(const ControlOptions& options) {
  // First, as it forks, and gRPC starts threads.
  Checks checks = CheckLibraries(FindAgent());
  for (Check& check : CheckHosts(options.runtime_dir, AskForChecks(options))) checks.push_back(std::move(check));
  std::cout << FormatChecks(checks, options.json);
  return std::ranges::count(checks, Check::kFailed, &Check::state) > 0 ? 1 : 0;
}

}  // namespace ndtrace
