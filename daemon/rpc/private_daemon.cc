#include "daemon/rpc/private_daemon.h"

#include <sys/prctl.h>

#include <csignal>
#include <cstdio>

#include "absl/strings/numbers.h"
#include "daemon/node/node.h"
#include "daemon/node/recording/fetch.h"
#include "daemon/node/worker.h"
#include "daemon/rpc/server.h"

namespace ndtrace {
namespace {

void ReplyToCli(const std::string& text) {
  std::fwrite(text.c_str(), 1, text.size() + 1, stdout);
  std::fflush(stdout);
}

}  // namespace

// The signals that are meant for the job stay blocked, as the CLI left them.
std::optional<int> RunIfPrivateDaemon(int argc, char** argv) {
  RecordingLength length;
  if (argc != 8 || argv[1] != std::string_view(kPrivateDaemonCommand) ||
      !absl::SimpleAtoi(argv[5], &length.skip_steps) || !absl::SimpleAtoi(argv[6], &length.steps) ||
      !absl::SimpleAtoi(argv[7], &length.duration_ns)) {
    return std::nullopt;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // If the CLI has died already, the input is at its end.
  NodeOptions options{.state_dir = argv[3], .single_recording = true, .launch = argv[4], .self_started_length = length};
  options.log = [](const std::string& line) { PrintMessage("ndtrace-cli", line); };
  UseWorkerProcesses(kDefaultWorkerMemoryMib, options);
  Node node(options);
  absl::StatusOr<std::unique_ptr<Server>> server = Server::Start(node, {.runtime_dir = argv[2]});
  ReplyToCli(server.ok() ? kPrivateDaemonReady : std::string(server.status().message()));
  if (!server.ok()) return 1;
  while (std::getchar() != EOF) continue;

  const bool recorded = node.recordings.Stop({.admin = true}, {}, node.jobs.now()).ok();
  node.stalls.SaveSnapshotInPart();
  server->reset();
  ReplyToCli(recorded ? kPrivateDaemonRecorded : "");
  // The files are in place already, so this only makes their digests. Readers make any that are missing.
  const absl::StatusOr<PartFiles> part = recorded ? PrepareFetch(node.jobs, {.admin = true}, {}) : PartFiles();
  if (part.ok()) part->head.manifest().SerializeToFileDescriptor(STDOUT_FILENO);
  return 0;
}

}  // namespace ndtrace
