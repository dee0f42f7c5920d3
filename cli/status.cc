#include "cli/status.h"

#include <iostream>

#include "base/status.h"
#include "cli/replies.h"

namespace ndtrace {

absl::Status RunStatus(const ControlOptions& options) {
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.runtime_dir));
  NDT_ASSIGN_OR_RETURN(const pb::StatusReply reply, client.Status(options.job));
  std::cout << FormatStatus(reply, options.json);
  return absl::OkStatus();
}

}  // namespace ndtrace
