#include <sys/prctl.h>
#include <sys/stat.h>

#include <csignal>
#include <cstdio>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/clock/probe_service.h"
#include "daemon/node/monitor/metrics.h"
#include "daemon/node/node.h"
#include "daemon/node/recording/fetch.h"
#include "daemon/node/worker.h"
#include "daemon/rpc/flags.h"
#include "daemon/rpc/server.h"
#include "daemon/rpc/systemd.h"

namespace ndtrace {
namespace {

void Log(const std::string& line) { PrintMessage("ndtraced", line); }

std::unique_ptr<MetricsServer> StartMetrics(const std::optional<HostPort>& address, Node& node) {
  if (!address) return nullptr;
  auto server = MetricsServer::Start(*address, [&node] {
    NodeMetrics metrics = CollectMetrics(node.jobs, node.captures);
    metrics.history = node.history.Metrics();
    return RenderMetrics(std::move(metrics), node.jobs.options().state_dir);
  });
  Log(server.ok() ? absl::StrCat("metrics are at http://", (*server)->address().ToString(), "/metrics")
                  : absl::StrCat("no metrics: ", server.status().message(), "; choose another with --metrics-listen"));
  return std::move(server).value_or(nullptr);
}

std::unique_ptr<ProbeService> StartProbes(const PeerOptions& peers) {
  if (!peers.listen) return nullptr;
  auto probes = ProbeService::Start(peers.listen->host, peers.listen->port, HostClockId());
  if (!probes.ok()) Log(absl::StrCat(probes.status().message(), "; clocks will rest on matched operations"));
  return std::move(probes).value_or(nullptr);
}

absl::StatusOr<Fd> LockFolderOfFlag(const std::filesystem::path& folder, mode_t mode, const char* flag) {
  absl::StatusOr<Fd> lock = LockFolder(folder, mode);
  if (lock.ok()) return lock;
  return absl::Status(lock.status().code(), absl::StrCat(lock.status().message(), "; choose another with ", flag));
}

absl::Status Serve(DaemonFlags flags) {
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  sigprocmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  RaiseOpenFileLimit();
  NDT_ASSIGN_OR_RETURN(const Fd runtime_lock, LockFolderOfFlag(flags.runtime_dir, 0755, "--runtime-dir"));
  NDT_ASSIGN_OR_RETURN(const Fd state_lock, LockFolderOfFlag(flags.state_dir, 0700, "--state-dir"));
  umask(0077);

  flags.node.state_dir = std::filesystem::absolute(flags.state_dir);
  flags.node.log = Log;
  UseWorkerProcesses(flags.digest_memory_mib, flags.node);
  Node node(flags.node);
  node.Restore();
  node.health.Start(flags.health);
  const std::unique_ptr<MetricsServer> metrics = StartMetrics(flags.metrics, node);
  const std::unique_ptr<ProbeService> probes = StartProbes(flags.server.peers);
  flags.server.runtime_dir = flags.runtime_dir;
  flags.server.probes = probes.get();
  NDT_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(node, flags.server));
  if (flags.server.peers.listen && !flags.server.peers.certificates) {
    Log("the peer port has no certificates, so whoever can reach it can act as any user");
  }
  Log("listening in " + flags.runtime_dir);
  ServeUntilSignal(*server, flags.runtime_dir, stop_signals, Log);
  node.health.SaveCounters(/*all=*/true);
  return absl::OkStatus();
}

void ReplyToCli(const std::string& text) {
  std::fwrite(text.c_str(), 1, text.size() + 1, stdout);
  std::fflush(stdout);
}

// If `ndtrace-cli run` started this process, serves its command as proto/control.h describes and returns the exit code.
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
  node.health.Start({});
  absl::StatusOr<std::unique_ptr<Server>> server = Server::Start(node, {.runtime_dir = argv[2]});
  ReplyToCli(server.ok() ? kPrivateDaemonReady : std::string(server.status().message()));
  if (!server.ok()) return 1;
  while (std::getchar() != EOF) continue;

  const bool recorded = node.recordings.Stop({.admin = true}, {}, node.jobs.now()).ok();
  node.writes.Finish();
  node.stalls.SaveSnapshotInPart();
  node.health.SaveCounters(/*all=*/true);
  server->reset();
  ReplyToCli(recorded ? kPrivateDaemonRecorded : "");
  // The files are in place already, so this only makes their digests. Readers make any that are missing.
  const absl::StatusOr<PartFiles> part = recorded ? PrepareFetch(node.jobs, {.admin = true}, {}) : PartFiles();
  if (part.ok()) part->head.manifest().SerializeToFileDescriptor(STDOUT_FILENO);
  return 0;
}

int Main(int argc, char** argv) {
  if (const std::optional<int> exit_code = RunIfWorker(argc, argv)) return *exit_code;
  if (const std::optional<int> exit_code = RunIfPrivateDaemon(argc, argv)) return *exit_code;
  DaemonFlags flags;
  if (const std::optional<int> exit_code = ParseFlags(argc, argv, flags)) return *exit_code;
  const absl::Status status = Serve(std::move(flags));
  if (!status.ok()) Log(std::string(status.message()));
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace ndtrace

int main(int argc, char** argv) {
  const int exit_code = ndtrace::Main(argc, argv);
  if (!ndtrace::ReaderThread::AnyRunning()) return exit_code;
  std::fflush(nullptr);
  _exit(exit_code);
}
