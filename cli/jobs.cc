#include "cli/jobs.h"

#include <iostream>

#include "base/status.h"
#include "cli/replies.h"

namespace ndtrace {

absl::Status RunJobs(const ControlOptions& options) {
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.runtime_dir));
  NDT_ASSIGN_OR_RETURN(const pb::JobsReply reply, client.Jobs());
  std::cout << FormatJobs(reply, options.json);
  return absl::OkStatus();
}

}  // namespace ndtrace
