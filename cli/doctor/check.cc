#include "cli/doctor/check.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/fd.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// Without persistence mode, cuInit takes several seconds for each GPU.
constexpr int kProbePatienceS = 60;
constexpr std::array<const char*, 4> kCheckStates = {"ok", "skipped", "warning", "failed"};

// Each check is its state as one digit, then its three texts with a NUL after each.
[[noreturn]] void SendChecks(int pipe, const Checks& checks) {
  std::string bytes;
  for (const Check& check : checks) {
    bytes += static_cast<char>('0' + check.state);
    for (const std::string& text : {check.name, check.detail, check.fix}) bytes.append(text.c_str()).push_back('\0');
  }
  _exit(write(pipe, bytes.data(), bytes.size()) == bytes.size() ? 0 : 1);
}

Checks ParseChecks(const std::string& bytes) {
  const std::vector<std::string> fields = absl::StrSplit(bytes, '\0');
  Checks checks;
  for (size_t i = 0; i + 3 < fields.size(); i += 3) {
    checks.push_back(
        {fields[i].substr(1), static_cast<Check::State>(fields[i][0] - '0'), fields[i + 1], fields[i + 2]});
  }
  return checks;
}

}  // namespace

Checks CheckInChild(const std::string& name, const std::string& fix, const std::function<Checks()>& probe) {
  const auto fail = [&](const std::string& detail) { return Checks{{name, Check::kFailed, detail, fix}}; };
  std::array<int, 2> ends{-1, -1};
  const pid_t child = pipe2(ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
  if (child < 0) return fail(absl::StrCat("no process could be started for this check: ", std::strerror(errno)));
  if (child == 0) {
    // What a library prints must not spoil the JSON.
    dup2(STDERR_FILENO, STDOUT_FILENO);
    SendChecks(ends[1], probe());
  }
  close(ends[1]);
  const Fd answer(ends[0]);
  std::string bytes;
  std::array<char, 4096> buffer{};
  for (ssize_t size = 1; size > 0;) {
    if (pollfd event{answer.get(), POLLIN}; poll(&event, 1, kProbePatienceS * 1000) <= 0) {
      // It is not waited for: a process that is stuck in the driver does not die.
      kill(child, SIGKILL);
      return fail(absl::StrCat("the check hung for ", kProbePatienceS, " s"));
    }
    size = read(answer.get(), buffer.data(), buffer.size());
    bytes.append(buffer.data(), std::max<ssize_t>(size, 0));
  }
  int result = 0;
  waitpid(child, &result, 0);
  if (WIFSIGNALED(result)) return fail(absl::StrCat("the check crashed: ", strsignal(WTERMSIG(result))));
  return bytes.empty() ? fail("a library ended the check's process") : ParseChecks(bytes);
}

std::string FormatChecks(const Checks& checks, bool json) {
  const auto count = [&](Check::State state) { return std::ranges::count(checks, state, &Check::state); };
  nlohmann::ordered_json list = nlohmann::ordered_json::array();
  std::string text;
  for (const Check& check : checks) {
    const std::string detail = Printable(check.detail), fix = Printable(check.fix);
    list.push_back({{"name", check.name}, {"state", kCheckStates[check.state]}, {"detail", detail}, {"fix", fix}});
    absl::StrAppendFormat(&text, "%-8s %-10s %s\n", kCheckStates[check.state], check.name, detail);
    if (!fix.empty()) absl::StrAppendFormat(&text, "%19s Fix: %s\n", "", fix);
  }
  if (json) return nlohmann::ordered_json{{"ok", count(Check::kFailed) == 0}, {"checks", list}}.dump(2) + "\n";
  return absl::StrCat(text, "\n", Plural(count(Check::kFailed), "failure"), ", ",
                      Plural(count(Check::kWarning), "warning"), ".\n");
}

}  // namespace ndtrace
