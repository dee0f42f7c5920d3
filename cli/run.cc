#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <new>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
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

// Blocks the signals that are meant for the job, in the private daemon too.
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
    return Await(child);
  }

  // Calls `work` in a child process, and returns its exit code. Whatever befalls it there, this process goes on.
  std::optional<int> RunApart(const std::function<void()>& work) const {
    // Signals that came after the command's end were meant for that.
    for (const timespec no_wait{}; sigtimedwait(&relayed_, nullptr, &no_wait) > 0;) continue;
    const pid_t child = fork();
    if (child < 0) return std::nullopt;
    if (child > 0) return Await(child);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pthread_sigmask(SIG_UNBLOCK, &relayed_, nullptr);
    try {
      work();
    } catch (const std::bad_alloc&) {
      std::fputs("ndtrace-cli: there is no report: out of memory; try `ndtrace-cli report` on a larger machine\n",
                 stderr);
    }
    _exit(0);
  }

 private:
  int Await(pid_t child) const {
    int result = 0;
    while (waitpid(child, &result, WNOHANG) == 0) {
      siginfo_t received{};
      if (sigwaitinfo(&relayed_, &received) < 0 || received.si_signo == SIGCHLD) continue;
      // A key on the terminal has signalled the whole process group already. A hang-up reaches only a session's leader.
      if (received.si_code != SI_KERNEL || received.si_signo == SIGHUP) kill(child, received.si_signo);
    }
    return WIFEXITED(result) ? WEXITSTATUS(result) : kExitSignalBase + WTERMSIG(result);
  }

  sigset_t relayed_;
  sigset_t original_;
};

// Another installation's agent is no other tool: the driver would not start it, so it would record nothing.
bool NvtxGoesToAnotherTool() {
  const char* path = std::getenv("NVTX_INJECTION64_PATH");
  return path != nullptr && *path != '\0' && std::filesystem::path(path).filename() != "libagent.so";
}

std::map<std::string, std::string> RecordingVariables(const RunOptions& options, const std::filesystem::path& agent,
                                                      const std::filesystem::path& runtime_dir) {
  std::map<std::string, std::string> variables = {
      {"CUDA_INJECTION64_PATH", agent},
      {"NDTRACE_RUNTIME_DIR", runtime_dir},
      {"NDTRACE_START", "1"},
      {"NDTRACE_LEVEL", options.level == pb::LEVEL_FULL ? "full" : "kernels"}};
  // NVTX reads this once, at its first use, which may come before the driver has loaded the agent.
  if (!NvtxGoesToAnotherTool()) variables["NVTX_INJECTION64_PATH"] = agent;
  return variables;
}

struct RunOutcome {
  int exit_code = 0;
  bool started = false;
};

RunOutcome RunCommand(const SignalRelay& relay, const std::vector<std::string>& command,
                      const std::map<std::string, std::string>& variables) {
  if (const std::optional<int> exit_code = relay.Run(command, variables)) return {*exit_code, true};
  const int error = errno;
  TellUser(absl::StrCat("cannot run ", command.front(), ": ", std::strerror(error)));
  return {error == ENOENT ? kExitNotFound : kExitCannotRun};
}

int RunUnrecorded(const SignalRelay& relay, const RunOptions& options, const absl::Status& reason) {
  TellUser(absl::StrCat(reason.message(), ", so the command runs without being recorded"));
  return RunCommand(relay, options.command, {}).exit_code;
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

// What of this node's part did not reach the disk. Empty if all of it did.
std::string DescribeUnsaved(const std::filesystem::path& output, const pb::Manifest& own) {
  uint64_t lost = 0;
  std::string problem;
  for (const pb::ProcessEntry& entry : own.processes()) {
    for (const pb::Tally& tally : entry.daemon_losses()) {
      for (const auto& [cause, count] : tally.lost()) lost += count;
      problem = entry.problem();
    }
  }
  const absl::StatusOr<pb::Manifest> saved = ReadManifest(output / PartName(own.part()));
  const bool has_manifest = saved.ok() && saved->end_ns() == own.end_ns();
  if (lost == 0) return has_manifest ? "" : "its manifest could not be written";
  return absl::StrCat(Plural(lost, "record"), has_manifest ? "" : " and its manifest", " could not be written (",
                      problem, ")");
}

void ReportOnRun(PrivateDaemon& daemon, const std::filesystem::path& output, bool json) {
  const std::optional<pb::Manifest> own = daemon.AwaitManifest();
  const std::string unsaved = own ? DescribeUnsaved(output, *own) : "it was never finished";
  if (!unsaved.empty()) TellUser(absl::StrCat("this node's part in ", output.string(), " is incomplete: ", unsaved));
  if (own && !AwaitTurnToReport(output, *own)) {
    TellUser(absl::StrCat(unsaved.empty() ? "saved this node's part; " : "", "for the whole job: ndtrace-cli report ",
                          output.string()));
    return;
  }
  if (unsaved.empty()) TellUser("saved in " + output.string());
  const absl::Status status =
      RunReport({.capture = output, .json = json, .name_capture = true, .out = stderr}).status();
  if (!status.ok()) TellUser(absl::StrCat("there is no report: ", status.message()));
}

// Returns whether there is anything to report on.
bool EndRecording(PrivateDaemon& daemon, const RunOutcome& outcome) {
  const absl::StatusOr<bool> recorded = daemon.Stop();
  if (!outcome.started) return false;
  if (!recorded.ok()) {
    TellUser(absl::StrCat(recorded.status().message(), ", so the capture may lack its end"));
  } else if (!*recorded) {
    TellUser(
        "nothing was recorded: no process of the command used CUDA. If one did, see that CUDA_INJECTION64_PATH and "
        "NDTRACE_RUNTIME_DIR reach it (containers and ssh drop them), and that NDTRACE_DISABLE is not set");
  }
  return recorded.value_or(!daemon.stuck());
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
  // Wrong usage and a wrong installation fail at once. After those, nothing that goes wrong with the recording keeps
  // the command from running, or changes its exit code.
  const absl::StatusOr<std::filesystem::path> output = PrepareOutput(options);
  if (!output.ok() && !absl::IsResourceExhausted(output.status())) return output.status();
  const SignalRelay relay;
  if (!output.ok()) return RunUnrecorded(relay, options, output.status());
  PrivateDaemon daemon;
  const absl::StatusOr<std::filesystem::path> runtime_dir = MakeRuntimeDir();
  const absl::Cleanup remove_folders = [&] {
    std::error_code ignored;
    if (runtime_dir.ok()) std::filesystem::remove_all(*runtime_dir, ignored);
    // This removes only an empty one. A folder that the user named may be about to get another run's part.
    if (options.output.empty() && !daemon.stuck()) rmdir(output->c_str());
  };
  if (!runtime_dir.ok()) return RunUnrecorded(relay, options, runtime_dir.status());
  if (absl::Status started = daemon.Start(*runtime_dir, *output, options.length); !started.ok()) {
    if (absl::IsFailedPrecondition(started)) return started;
    return RunUnrecorded(relay, options, started);
  }
  const RunOutcome outcome = RunCommand(relay, options.command, RecordingVariables(options, agent, *runtime_dir));
  if (EndRecording(daemon, outcome) && relay.RunApart([&] { ReportOnRun(daemon, *output, options.json); }) != 0) {
    TellUser("there is no report, as making it failed or was interrupted; try `ndtrace-cli report " + output->string() +
             "`");
  }
  return outcome.exit_code;
}

}  // namespace ndtrace
