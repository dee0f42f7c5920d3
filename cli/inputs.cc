#include "cli/inputs.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "daemon/digest/digest_file.h"
#include "daemon/import/files/archive.h"
#include "daemon/import/import.h"

namespace ndtrace {
namespace {

// A capture, a hang's evidence or exported tables. A path that cannot be listed is left to the command to refuse.
bool IsOwnFolder(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::exists(path, error) && !std::filesystem::is_directory(path, error)) return false;
  bool empty = true;
  for (std::filesystem::directory_iterator it(path, error), end; !error && it != end;
       it.increment(error), empty = false) {
    const std::string name = it->path().filename();
    std::error_code ignored;
    if (name == "manifest" || name == "snapshot" || name == "ranks" || name.starts_with("part-") ||
        std::filesystem::exists(it->path() / "manifest", ignored)) {
      return true;
    }
  }
  return empty;
}

// An archive usually holds one folder with everything in it.
std::filesystem::path InnermostFolder(std::filesystem::path folder) {
  std::error_code error;
  while (!IsOwnFolder(folder)) {
    std::vector<std::filesystem::path> entries;
    for (std::filesystem::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
      if (!it->path().filename().string().starts_with('.') && it->path().filename() != "__MACOSX")
        entries.push_back(*it);
    }
    if (entries.size() != 1 || !std::filesystem::is_directory(entries[0], error)) break;
    folder = entries[0];
  }
  return folder;
}

absl::StatusOr<std::filesystem::path> MakeCapture(const std::filesystem::path& input,
                                                  const std::filesystem::path& scratch) {
  ImportSource source{input, input};
  if (IsArchive(input)) {
    source.path = scratch / "unpacked";
    if (const absl::Status status = UnpackArchive(input, source.path); !status.ok())
      return absl::Status(status.code(), absl::StrCat(input.string(), " ", status.message()));
    if (std::filesystem::path inner = InnermostFolder(source.path); IsOwnFolder(inner)) return inner;
  }
  const absl::Status status = ImportTraces(
                                  {&source, 1}, scratch / "capture", [](size_t, size_t) {}, WriteDigests)
                                  .status();
  if (absl::IsNotFound(status))
    return absl::NotFoundError(absl::StrCat(input.string(), " holds no capture, and `import` ", status.message()));
  NDT_RETURN_IF_ERROR(status);
  return scratch / "capture";
}

absl::StatusOr<int> ConvertAndRun(const std::vector<std::filesystem::path*>& inputs,
                                  const std::filesystem::path& scratch,
                                  const std::function<absl::StatusOr<int>()>& command) {
  std::vector<std::pair<std::string, std::string>> given_names;
  for (std::filesystem::path* input : inputs) {
    const std::string given = *input;
    NDT_ASSIGN_OR_RETURN(*input, MakeCapture(given, scratch / absl::StrCat(given_names.size())));
    given_names.emplace_back(*input, given);
  }
  absl::StatusOr<int> result = command();
  if (result.ok()) return result;
  return absl::Status(result.status().code(), absl::StrReplaceAll(result.status().message(), given_names));
}

}  // namespace

absl::StatusOr<int> RunOnCaptures(const std::vector<std::filesystem::path*>& inputs,
                                  const std::function<absl::StatusOr<int>()>& command) {
  std::vector<std::filesystem::path*> foreign = inputs;
  std::erase_if(foreign, [](const std::filesystem::path* path) { return path->empty() || IsOwnFolder(*path); });
  if (foreign.empty()) return command();
  std::error_code error;
  std::string scratch = std::filesystem::temp_directory_path(error) / "ndtrace-import-XXXXXX";
  if (error || mkdtemp(scratch.data()) == nullptr)
    return absl::ErrnoToStatus(error ? error.value() : errno,
                               "cannot make a folder in TMPDIR to import the traces into");

  sigset_t awaited, before;
  sigemptyset(&awaited);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP}) sigaddset(&awaited, signal);
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &awaited, &before);
  const pid_t child = fork();
  if (child == 0) {
    sigprocmask(SIG_SETMASK, &before, nullptr);
    return ConvertAndRun(foreign, scratch, command);
  }
  const int fork_error = errno;
  int status = 0;
  for (int signal = 0; child > 0 && waitpid(child, &status, WNOHANG) == 0;) {
    if (sigwait(&awaited, &signal) == 0 && signal != SIGCHLD) kill(child, signal);
  }
  std::filesystem::remove_all(scratch, error);
  if (child < 0) return absl::ErrnoToStatus(fork_error, "cannot start a process to import the traces");
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace ndtrace
