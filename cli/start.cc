#include <iostream>

#include "base/status.h"
#include "cli/commands.h"
#include "cli/replies.h"

namespace ndtrace {

absl::Status RunStart(const StartOptions& options) {
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.control.runtime_dir));
  pb::StartRequest request;
  *request.mutable_job() = options.control.job;
  request.set_level(options.level);
  request.set_duration_ns(options.length.duration_ns);
  request.set_skip_steps(options.length.skip_steps);
  request.set_steps(options.length.steps);
  request.set_keep_ns(options.keep_ns);
  request.set_every_ns(options.every_ns);
  request.set_detach(options.detach);
  NDT_ASSIGN_OR_RETURN(const pb::StartReply reply, client.Start(request));
  std::cout << FormatStart(request, reply, options.control.json) << std::flush;
  std::string example;
  for (const pb::HostStart& host : reply.hosts()) {
    if (host.answered() > 0) return absl::OkStatus();
    if (!host.failed().empty()) example = " (one says: " + host.failed(0).problem() + ")";
  }
  return absl::UnavailableError("no rank began to record" + example + "; `ndtrace-cli status` shows their states");
}

}  // namespace ndtrace
