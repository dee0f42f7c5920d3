#include "daemon/output/stacks_render.h"

#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "daemon/timeline/job/warnings.h"

namespace ndtrace {
namespace {

constexpr size_t kInnermostFramesShown = 5;
constexpr size_t kUsersFramesShown = 8;
// Of each role: those of the fewest ranks, and then the one of the most.
constexpr size_t kRareThreadsShown = 8;

struct RoleNames {
  const char* key;
  const char* heading;
};
constexpr std::array<RoleNames, 5> kRoles = {{{"main", "Main threads"},
                                              {"python", "Other Python threads"},
                                              {"child_python", "Python threads of child processes"},
                                              {"native", "Threads without Python"},
                                              {"child_native", "Child processes' threads without Python"}}};

std::string StateText(const FoldedThread& thread) {
  return absl::StrCat(thread.state, thread.blocked_in.empty() ? "" : " in ", thread.blocked_in,
                      thread.collects_garbage ? ", collecting garbage"
                      : thread.holds_gil      ? ", holding the GIL"
                                              : "");
}

}  // namespace

std::string StackText(std::span<const StackFrame> innermost_first, const char* indent) {
  std::string text;
  size_t skipped = 0, users = 0;
  const auto end_gap = [&] {
    if (skipped > 0) absl::StrAppend(&text, indent, "... ", Plural(std::exchange(skipped, 0), "frame"), "\n");
  };
  for (size_t i = 0; i < innermost_first.size(); ++i) {
    const StackFrame& frame = innermost_first[i];
    if ((frame.is_users() && ++users <= kUsersFramesShown) || i < kInnermostFramesShown) {
      end_gap();
      absl::StrAppend(&text, indent, Printable(frame.Describe()), "\n");
    } else {
      ++skipped;
    }
  }
  end_gap();
  return text;
}

std::string ThreadText(const FoldedThread& thread) {
  const bool of_child = thread.role == FoldedThread::kChildPython || thread.role == FoldedThread::kChildNative;
  std::string who = thread.role == FoldedThread::kMain ? "main thread" : thread.name;
  if (thread.threads > thread.ranks.size()) who += absl::StrCat(" (", Plural(thread.threads, "thread"), ")");
  std::string heading =
      absl::StrCat(NameRanks(thread.ranks), ", ", who, of_child ? " in a child process" : "", ": ", StateText(thread));
  heading[0] = absl::ascii_toupper(heading[0]);
  return absl::StrCat("  ", Printable(heading), "\n", StackText(thread.stack, "      "));
}

nlohmann::ordered_json StackJson(std::span<const StackFrame> innermost_first) {
  nlohmann::ordered_json frames;
  for (const StackFrame& frame : innermost_first) {
    frames.push_back({{"function", Printable(frame.function)},
                      {"file", Printable(frame.file)},
                      {"line", frame.line != 0 ? nlohmann::ordered_json(frame.line) : nullptr}});
  }
  return frames;
}

nlohmann::ordered_json ThreadsJson(std::span<const FoldedThread> threads) {
  auto all = nlohmann::ordered_json::array();
  for (const FoldedThread& thread : threads) {
    all.push_back(
        {{"role", kRoles[thread.role].key},
         {"ranks", thread.ranks},
         {"threads", thread.threads},
         {"name", Printable(thread.name)},
         {"state", Printable(thread.state)},
         {"blocked_in", thread.blocked_in.empty() ? nullptr : nlohmann::ordered_json(Printable(thread.blocked_in))},
         {"holds_gil", thread.holds_gil},
         {"collects_garbage", thread.collects_garbage},
         {"stack", StackJson(thread.stack)}});
  }
  return all;
}

std::string RenderText(const FoldedStacks& stacks) {
  std::string text;
  const auto line = [&](const auto&... pieces) { absl::StrAppend(&text, Printable(absl::StrCat(pieces...)), "\n"); };
  line("Job '", stacks.job, "', attempt ", stacks.attempt, ", ", Plural(stacks.ranks.size(), "rank"), ".");
  if (stacks.saved) line("These stacks were saved at a stall or a crash, and the job has changed since.");
  const std::vector<FoldedThread>& threads = stacks.threads;
  for (size_t first = 0, end = 0; first < threads.size(); first = end) {
    while (end < threads.size() && threads[end].role == threads[first].role) ++end;
    line("");
    line(kRoles[threads[first].role].heading);
    for (size_t i = first; i < end; ++i) {
      if (i < first + kRareThreadsShown || i + 1 == end) text += ThreadText(threads[i]);
      if (i == first + kRareThreadsShown && i + 1 < end)
        line("  ... ", end - i - 1, " more, which --json or --ranks shows");
    }
  }
  if (!stacks.problems.empty() || !stacks.missing_ranks.empty() || !stacks.failed_hosts.empty()) line("");
  for (const auto& [ranks, problem] : stacks.problems)
    line("Stacks are missing on ", NameRanks(ranks), ": ", problem, ".");
  if (!stacks.missing_ranks.empty()) line("No daemon answered for ", NameRanks(stacks.missing_ranks), ".");
  std::map<std::string, std::vector<std::string>> by_problem;
  for (const auto& [host, problem] : stacks.failed_hosts) by_problem[problem].push_back(host);
  for (const auto& [problem, hosts] : by_problem) line("No answer from ", ListSome(hosts), ": ", problem);
  return text;
}

std::string RenderJson(const FoldedStacks& stacks) {
  auto problems = nlohmann::ordered_json::array(), failed = nlohmann::ordered_json::array();
  for (const auto& [ranks, problem] : stacks.problems)
    problems.push_back({{"ranks", ranks}, {"problem", Printable(problem)}});
  for (const auto& [host, problem] : stacks.failed_hosts)
    failed.push_back({{"host", Printable(host)}, {"problem", Printable(problem)}});
  const nlohmann::ordered_json document = {{"job", Printable(stacks.job)}, {"attempt", stacks.attempt},
                                           {"saved", stacks.saved},        {"threads", ThreadsJson(stacks.threads)},
                                           {"problems", problems},         {"missing_ranks", stacks.missing_ranks},
                                           {"failed_hosts", failed}};
  return document.dump(2) + "\n";
}

}  // namespace ndtrace
