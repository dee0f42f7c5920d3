#include <iostream>

#include "base/status.h"
#include "cli/commands.h"
#include "cli/replies.h"

namespace ndtrace {

absl::Status RunJobs(const JobsOptions& options) {
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.control.runtime_dir));
  pb::JobsRequest request;
  request.set_all_hosts(options.all_hosts);
  *request.mutable_hosts() = options.control.job.hosts();
  NDT_ASSIGN_OR_RETURN(const pb::JobsReply reply, client.Jobs(request));
  std::cout << FormatJobs(reply, options.control.json);
  return absl::OkStatus();
}

}  // namespace ndtrace
