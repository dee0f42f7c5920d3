#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <new>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/private_daemon.h"
#include "daemon/store/capture.h"
#include "daemon/store/download.h"
#include "daemon/store/membership.h"

namespace ndtrace {
namespace {

// As in a shell.
constexpr int kExitCannotRun = 126;
constexpr int kExitNotFound = 127;
constexpr int kExitSignalBase = 128;
// The job's nodes stay allocated while one of them waits or computes.
constexpr uint32_t kMostRanksToReport = 256;
constexpr int64_t kOtherNodesWaitNs = 5 * kSecond;

void TellUser(const std::string& line) { PrintMessage("ndtrace-cli", line); }

absl::StatusOr<std::filesystem::path> MakeRuntimeDir() {
  std::error_code error;
  std::filesystem::path parent = std::filesystem::temp_directory_path(error);
  // Schedulers hand on a TMPDIR that may not exist on this node.
  if (error) parent = "/tmp";
  std::string name = std::filesystem::absolute(parent / "ndtrace-run-XXXXXX", error);
  if (mkdtemp(name.data()) == nullptr) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot make a folder in ", parent.string(), " (see TMPDIR)"));
  }
  return name;
}

absl::StatusOr<std::filesystem::path> PrepareOutput(const RunOptions& options) {
  if (options.output.empty()) return MakeCaptureFolder(std::filesystem::path(options.command.front()).filename());
  if (std::error_code error; std::filesystem::is_regular_file(options.output, error)) {
    return absl::FailedPreconditionError(absl::StrCat(options.output.string(), " is a file; give -o a folder"));
  }
  NDT_RETURN_IF_ERROR(MakeFolders(options.output));
  if (access(options.output.c_str(), W_OK | X_OK) != 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot write in ", options.output.string()));
  }
  return options.output;
}

// Blocks the signals that are meant for the job, in the private daemon too, until it is destroyed.
class SignalRelay {
 public:
  SignalRelay() {
    sigemptyset(&relayed_);
    for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD}) sigaddset(&relayed_, number);
    std::signal(SIGCHLD, SIG_DFL);
    sigset_t blocked = relayed_;
    // A closed stderr or a limit on file size must not cost the job's exit code.
    sigaddset(&blocked, SIGPIPE);
    sigaddset(&blocked, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &blocked, &original_);
  }
  ~SignalRelay() {
    const timespec no_wait{};
    while (sigtimedwait(&relayed_, nullptr, &no_wait) > 0) {
    }
    pthread_sigmask(SIG_UNBLOCK, &relayed_, nullptr);
  }

  // Returns the exit code. If the command cannot be started, it returns nothing and sets errno.
  std::optional<int> Run(std::vector<std::string> command, const std::map<std::string, std::string>& variables) const {
    std::vector<std::string> environment;
    for (char** entry = environ; *entry != nullptr; ++entry) {
      if (!variables.contains(std::string(*entry, std::strcspn(*entry, "=")))) environment.emplace_back(*entry);
    }
    for (const auto& [name, value] : variables) environment.push_back(absl::StrCat(name, "=", value));
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &original_);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    pid_t child = 0;
    const int error = posix_spawnp(&child, command.front().c_str(), nullptr, &attributes, CStrings(command).data(),
                                   CStrings(environment).data());
    posix_spawnattr_destroy(&attributes);
    errno = error;
    if (error != 0) return std::nullopt;

    int result = 0;
    while (waitpid(child, &result, WNOHANG) == 0) {
      siginfo_t received{};
      if (sigwaitinfo(&relayed_, &received) < 0 || received.si_signo == SIGCHLD) continue;
      // A key on the terminal has signalled the whole process group already. A hang-up reaches only a session's leader.
      if (received.si_code != SI_KERNEL || received.si_signo == SIGHUP) kill(child, received.si_signo);
    }
    return WIFEXITED(result) ? WEXITSTATUS(result) : kExitSignalBase + WTERMSIG(result);
  }

 private:
  sigset_t relayed_;
  sigset_t original_;
};

// Another installation's agent is no other tool: the driver would not start it, so it would record nothing.
bool NvtxGoesToAnotherTool() {
  const char* path = std::getenv("NVTX_INJECTION64_PATH");
  return path != nullptr && *path != '\0' && std::filesystem::path(path).filename() != "libagent.so";
}

struct RunOutcome {
  int exit_code = 0;
  bool started = false;
  bool recorded = false;
};

absl::StatusOr<RunOutcome> RecordCommand(const RunOptions& options, const std::filesystem::path& agent,
                                         const std::filesystem::path& output, PrivateDaemon& daemon) {
  const SignalRelay relay;
  NDT_ASSIGN_OR_RETURN(const std::filesystem::path runtime_dir, MakeRuntimeDir());
  const absl::Cleanup remove = [&] {
    std::error_code ignored;
    std::filesystem::remove_all(runtime_dir, ignored);
  };
  NDT_RETURN_IF_ERROR(daemon.Start(runtime_dir, output, options.length));
  std::map<std::string, std::string> variables = {
      {"CUDA_INJECTION64_PATH", agent},
      {"NDTRACE_RUNTIME_DIR", runtime_dir},
      {"NDTRACE_START", "1"},
      {"NDTRACE_LEVEL", options.level == pb::LEVEL_FULL ? "full" : "kernels"}};
  // NVTX reads this once, at its first use, which may come before the driver has loaded the agent.
  if (!NvtxGoesToAnotherTool()) variables["NVTX_INJECTION64_PATH"] = agent;
  const std::optional<int> exit_code = relay.Run(options.command, variables);
  if (!exit_code) {
    const int error = errno;
    TellUser(absl::StrCat("cannot run ", options.command.front(), ": ", std::strerror(error)));
    daemon.Stop().IgnoreError();
    return RunOutcome{.exit_code = error == ENOENT ? kExitNotFound : kExitCannotRun};
  }
  const absl::StatusOr<bool> recorded = daemon.Stop();
  if (!recorded.ok()) TellUser(absl::StrCat(recorded.status().message(), ", so the capture may lack its end"));
  return RunOutcome{*exit_code, true, recorded.value_or(true)};
}

bool HasEndedWithDigests(const Part& part) {
  return part.manifest.end_ns() != 0 &&
         std::ranges::none_of(part.processes, [](const ProcessFiles& files) { return files.digest.empty(); });
}

// Several runs, each on a node of its own, may write into one folder. This tells whether the one that has just finished
// the part `own` is to print the report. If it is, this first gives the other nodes a few seconds to finish theirs.
bool AwaitTurnToReport(const std::filesystem::path& folder, const pb::Manifest& own) {
  const ClaimedRanks claimed = ClaimedRanksOf(own);
  if (claimed.world_size != 0 && claimed.ranks.size() >= claimed.world_size) return true;
  if (claimed.world_size > kMostRanksToReport || (!claimed.ranks.empty() && !claimed.ranks.contains(0))) return false;
  for (const int64_t deadline_ns = MonotonicNs() + kOtherNodesWaitNs;; absl::SleepFor(absl::Milliseconds(200))) {
    const absl::StatusOr<Capture> capture = OpenCapture(folder);
    if (!capture.ok()) return true;  // The report says why.
    const std::vector<Part>& parts = capture->parts;
    const auto is_own = [&](const Part& part) { return part.manifest.part() == own.part(); };
    // Without ranks, the first part's run takes it.
    if (claimed.ranks.empty() ? !is_own(parts.front()) : std::ranges::none_of(parts, is_own)) return false;
    const auto ready = [&](const Part& part) { return is_own(part) || HasEndedWithDigests(part); };
    if (std::ranges::all_of(parts, ready) || MonotonicNs() >= deadline_ns) return true;
  }
}

// No failure of this may change the command's exit code.
void ReportOnRun(const std::filesystem::path& capture, bool json) {
  absl::Status status;
  try {
    status = RunReport({.capture = capture, .json = json, .name_capture = true, .out = stderr});
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("out of memory; try `ndtrace-cli report` on a larger machine");
  }
  if (!status.ok()) TellUser(absl::StrCat("there is no report: ", status.message()));
}

}  // namespace

absl::StatusOr<std::filesystem::path> FindAgent() {
  std::error_code error;
  const std::filesystem::path folder = ProgramFolder();
  std::vector<std::filesystem::path> places = {folder.parent_path() / "lib/ndtrace/libagent.so",
                                               folder.parent_path() / "lib/libagent.so", folder / "libagent.so"};
  if (const char* chosen = std::getenv("NDTRACE_AGENT"); chosen != nullptr && *chosen != '\0') places = {chosen};
  for (const std::filesystem::path& place : places) {
    if (std::filesystem::is_regular_file(place, error)) return std::filesystem::absolute(place, error);
  }
  return absl::NotFoundError(
      absl::StrCat("there is no ", places.front().string(), "; set NDTRACE_AGENT to the path of libagent.so"));
}

absl::StatusOr<int> RunAndRecord(const RunOptions& options) {
  NDT_ASSIGN_OR_RETURN(const std::filesystem::path agent, FindAgent());
  NDT_ASSIGN_OR_RETURN(const std::filesystem::path output, PrepareOutput(options));
  PrivateDaemon daemon;
  const absl::StatusOr<RunOutcome> outcome = RecordCommand(options, agent, output, daemon);
  if (!outcome.ok() || !outcome->recorded) {
    // A folder that the user named may be about to get another run's part.
    if (options.output.empty()) rmdir(output.c_str());
    if (!outcome.ok()) return outcome.status();
    if (outcome->started) {
      TellUser(
          "nothing was recorded: no process of the command used CUDA. If one did, see that CUDA_INJECTION64_PATH and "
          "NDTRACE_RUNTIME_DIR reach it (containers and ssh drop them), and that NDTRACE_DISABLE is not set");
    }
    return outcome->exit_code;
  }

  const std::optional<pb::Manifest> own = daemon.AwaitManifest();
  if (!own || AwaitTurnToReport(output, *own)) {
    TellUser("saved in " + output.string());
    ReportOnRun(output, options.json);
  } else {
    TellUser(absl::StrCat("saved this node's part; for the whole job: ndtrace-cli report ", output.string()));
  }
  return outcome->exit_code;
}

}  // namespace ndtrace
