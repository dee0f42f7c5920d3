#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "cli/commands.h"

namespace ndtrace {

absl::Status RunStop(FetchOptions options) {
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.control.runtime_dir));
  NDT_ASSIGN_OR_RETURN(const pb::StopReply reply, client.Stop(options.control.job));
  for (const pb::HostStop& host : reply.hosts()) {
    if (!host.problem().empty()) continue;
    options.recording = host.recording();
    options.control.job.set_name(host.job().name());
  }
  absl::Status status = RunFetch(options);
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(absl::StripSuffix(status.message(), "."),
                                      ". The recording has ended, and the daemon keeps it for `ndtrace-cli fetch`")};
}

}  // namespace ndtrace
