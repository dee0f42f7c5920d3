#include "cli/private_daemon.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/system.h"

namespace ndtrace {
namespace {

// The daemon itself waits for the agents' last records for a quarter of this.
constexpr int kReplyTimeoutS = 30;

// See Manifest.launch.
std::string LaunchName() {
  // Not Slurm's step, since some launchers make one for each node.
  for (const char* name : {"NDTRACE_JOB", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"}) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return "";
}

}  // namespace

PrivateDaemon::~PrivateDaemon() {
  shutdown(socket_.get(), SHUT_RDWR);
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  // A process that waits for a frozen disk outlasts even that.
  if (!stuck_) waitpid(pid_, nullptr, 0);
}

absl::Status PrivateDaemon::Start(const std::filesystem::path& runtime_dir, const std::filesystem::path& capture,
                                  const RecordingLength& length) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make a socket");
  }
  socket_ = Fd(ends[0]);
  std::vector<std::string> arguments = {ProgramFolder() / "ndtraced",
                                        kPrivateDaemonCommand,
                                        runtime_dir,
                                        capture,
                                        LaunchName(),
                                        absl::StrCat(length.skip_steps),
                                        absl::StrCat(length.steps),
                                        absl::StrCat(length.duration_ns)};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int target : {STDIN_FILENO, STDOUT_FILENO}) posix_spawn_file_actions_adddup2(&actions, ends[1], target);
  const int error = posix_spawn(&pid_, arguments[0].c_str(), &actions, nullptr, CStrings(arguments).data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error != 0) {
    const absl::Status status =
        absl::ErrnoToStatus(error, "`run` needs ndtraced beside ndtrace-cli, and cannot start " + arguments[0]);
    return absl::IsResourceExhausted(status) || absl::IsUnavailable(status)
               ? status
               : absl::FailedPreconditionError(status.message());
  }
  NDT_ASSIGN_OR_RETURN(const std::string reply, ReadReply());
  return reply == kPrivateDaemonReady ? absl::OkStatus() : absl::UnavailableError(reply);
}

absl::StatusOr<bool> PrivateDaemon::Stop() {
  shutdown(socket_.get(), SHUT_WR);
  const absl::StatusOr<std::string> reply = ReadReply();
  if (!reply.ok()) return reply.status();
  return *reply == kPrivateDaemonRecorded;
}

std::optional<pb::Manifest> PrivateDaemon::AwaitManifest() {
  pb::Manifest manifest;
  return manifest.ParseFromFileDescriptor(socket_.get()) && manifest.part() != 0 ? std::optional(manifest)
                                                                                 : std::nullopt;
}

absl::StatusOr<std::string> PrivateDaemon::ReadReply() {
  std::string reply;
  for (char byte = 0;; reply += byte) {
    if (pollfd input{socket_.get(), POLLIN}; poll(&input, 1, 1000 * kReplyTimeoutS) == 0) {
      stuck_ = true;
      kill(pid_, SIGKILL);
      return absl::DeadlineExceededError(absl::StrCat("the ndtraced that records the command gave no answer in ",
                                                      kReplyTimeoutS, " s; its disk may be stuck"));
    }
    if (read(socket_.get(), &byte, 1) != 1) break;
    if (byte == '\0') return reply;
  }
  return absl::UnavailableError("the ndtraced that records the command ended early");
}

}  // namespace ndtrace
