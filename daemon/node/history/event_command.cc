#include "daemon/node/history/event_command.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/text.h"

namespace ndtrace {
namespace {

constexpr int64_t kCommandGraceNs = 2 * kSecond;
constexpr absl::Duration kCommandPollPeriod = absl::Milliseconds(10);

// The child leads a process group, and has none of the daemon's blocked or ignored signals.
absl::StatusOr<pid_t> SpawnShell(const std::string& command, const Fd& input) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  std::vector<std::string> arguments = {"sh", "-c", command};
  pid_t child = 0;
  const int error = posix_spawn(&child, "/bin/sh", &actions, &attributes, CStrings(arguments).data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return absl::ErrnoToStatus(error, "/bin/sh cannot be started");
  return child;
}

// Returns its wait status, or nothing if it still runs at the deadline.
std::optional<int> AwaitChild(pid_t child, const std::function<int64_t()>& deadline_ns) {
  for (int result = 0;; absl::SleepFor(kCommandPollPeriod)) {
    if (waitpid(child, &result, WNOHANG) != 0) return result;
    if (MonotonicNs() >= deadline_ns()) return std::nullopt;
  }
}

}  // namespace

EventCommand::EventCommand(const NodeOptions& options) : options_(options) {
  if (!options.history.command.empty()) thread_ = std::thread([this] { RunAll(); });
}

EventCommand::~EventCommand() {
  stop_by_ns_ = MonotonicNs() + kCommandGraceNs;
  if (const absl::MutexLock lock(&mutex_); true) stopping_ = true;
  changed_.Signal();
  if (thread_.joinable()) thread_.join();
}

void EventCommand::Submit(std::string json) {
  if (options_.history.command.empty()) return;
  const absl::MutexLock lock(&mutex_);
  if (waiting_.size() < kMaxWaiting) {
    waiting_.push_back(std::move(json));
    changed_.Signal();
  } else {
    ++dropped_;
    ++failed_;
  }
}

void EventCommand::RunAll() {
  pthread_setname_np(pthread_self(), "ndtrace-command");
  while (true) {
    std::string json;
    uint64_t dropped = 0;
    {
      const absl::MutexLock lock(&mutex_);
      while (waiting_.empty() && !stopping_) changed_.Wait(&mutex_);
      if (MonotonicNs() >= stop_by_ns_) dropped_ += std::exchange(waiting_, {}).size();
      dropped = std::exchange(dropped_, 0);
      if (!waiting_.empty()) {
        json = std::move(waiting_.front());
        waiting_.pop_front();
      }
    }
    if (dropped > 0) options_.log("the command of --on-event was not run for " + Plural(dropped, "event"));
    if (json.empty()) return;
    const absl::Status status = Run(json);
    if (!status.ok()) options_.log(absl::StrCat("the command of --on-event failed: ", status.message()));
    ++(status.ok() ? succeeded_ : failed_);
  }
}

absl::Status EventCommand::Run(const std::string& json) {
  // Unlike a pipe, this takes all of the event whether or not the command reads it.
  const Fd input(memfd_create("event", MFD_CLOEXEC));
  if (!input.valid() || pwrite(input.get(), json.data(), json.size(), 0) != static_cast<ssize_t>(json.size())) {
    return absl::ErrnoToStatus(errno, "its input cannot be made");
  }
  const int64_t began_ns = MonotonicNs(), deadline_ns = began_ns + options_.history.command_timeout_ns;
  const absl::StatusOr<pid_t> child = SpawnShell(options_.history.command, input);
  if (!child.ok()) return child.status();
  const std::optional<int> result = AwaitChild(*child, [&] { return std::min(deadline_ns, stop_by_ns_.load()); });
  if (!result) {
    const int64_t killed_ns = MonotonicNs();
    kill(-*child, SIGKILL);
    // A process that is stuck on a disk does not die, and is left as a zombie.
    AwaitChild(*child, [&] { return killed_ns + kCommandGraceNs; });
    return absl::DeadlineExceededError("it was killed after " + FormatDuration(killed_ns - began_ns));
  }
  if (!WIFEXITED(*result)) return absl::AbortedError(absl::StrCat("it died of signal ", WTERMSIG(*result)));
  if (WEXITSTATUS(*result) != 0) return absl::UnknownError(absl::StrCat("its exit code was ", WEXITSTATUS(*result)));
  return absl::OkStatus();
}

}  // namespace ndtrace
