// The commands `history` and `health`.

#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/status.h"
#include "cli/commands.h"
#include "daemon/output/history_render.h"

namespace ndtrace {
namespace {

pb::HistoryRequest HistoryRequestOf(const HistoryCommand& command) {
  const pb::JobSelector& job = command.control.job;
  pb::HistoryRequest request;
  if (job.has_name()) request.set_name(job.name());
  if (job.has_uid()) request.set_uid(job.uid());
  if (job.has_attempt()) request.set_attempt(job.attempt());
  *request.mutable_hosts() = job.hosts();
  request.set_since_ns(command.since_ns);
  return request;
}

}  // namespace

absl::StatusOr<int64_t> ParseSince(const std::string& text) {
  absl::Duration duration;
  if (double days = 0; text.ends_with('d') && absl::SimpleAtod(text.substr(0, text.size() - 1), &days)) {
    duration = absl::Hours(24) * days;
  } else if (!absl::ParseDuration(text, &duration)) {
    duration = absl::ZeroDuration();
  }
  if (duration >= absl::Seconds(1) && duration <= absl::Hours(24 * 3650)) return absl::ToInt64Nanoseconds(duration);
  return absl::InvalidArgumentError(
      absl::StrCat("'", text, "' is no time from 1s to 3650d; write it like 90m, 24h or 7d"));
}

absl::Status RunHistory(const HistoryCommand& command) {
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(command.control.runtime_dir));
  NDT_ASSIGN_OR_RETURN(const pb::HistoryReply reply, client.History(HistoryRequestOf(command)));
  std::cout << (command.control.json ? RenderJson(reply) : RenderText(reply, command.control.job.has_name()));
  return absl::OkStatus();
}

absl::Status RunHealth(const HistoryCommand& command) {
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(command.control.runtime_dir));
  NDT_ASSIGN_OR_RETURN(const pb::HealthReply reply, client.Health(HistoryRequestOf(command)));
  std::cout << (command.control.json ? RenderJson(reply) : RenderText(reply));
  return absl::OkStatus();
}

}  // namespace ndtrace
