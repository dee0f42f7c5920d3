#include "agent/stacks/all_threads.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "agent/stacks/python_reader.h"

namespace ndtrace::stacks {
namespace {

constexpr size_t kMaxDescendants = 64;
constexpr size_t kMaxListedThreads = 2048;
constexpr int kTries = 20;

struct Threads {
  std::vector<pb::ThreadStack> threads;
  std::vector<pid_t> children;
  bool has_agent = false;
};

Threads ListThreads(pid_t pid) {
  Threads found;
  std::error_code error;
  for (std::filesystem::directory_iterator it(absl::StrCat("/proc/", pid, "/task"), error), end; !error && it != end;
       it.increment(error)) {
    // "ID (NAME) STATE ...", where the name may hold any character.
    std::string stat;
    std::getline(std::ifstream(it->path() / "stat"), stat, '\0');
    const size_t name_begin = stat.find('(') + 1, name_end = stat.rfind(')');
    uint32_t id = 0;
    if (name_end == std::string::npos || name_end + 2 >= stat.size() ||
        !absl::SimpleAtoi(it->path().filename().string(), &id))
      continue;
    std::ifstream children(it->path() / "children");
    for (pid_t child = 0; children >> child;) found.children.push_back(child);
    pb::ThreadStack thread;
    thread.set_id(id);
    thread.set_name(stat.substr(name_begin, name_end - name_begin));
    thread.set_state(stat.substr(name_end + 2, 1));
    thread.set_main(id == pid);
    std::ifstream(it->path() / "wchan") >> *thread.mutable_blocked_in();
    if (thread.blocked_in() == "0") thread.clear_blocked_in();
    const bool is_agents =
        thread.name() == "ndtrace-uplink" || thread.name() == "ndtrace-record" || thread.name() == "ndtrace-stacks";
    found.has_agent |= is_agents;
    if (!is_agents) found.threads.push_back(std::move(thread));
  }
  return found;
}

// Returns what kept some stack from being read, if anything did.
std::string AddStacks(pid_t pid, const Python& python, StackTable& table, std::vector<pb::ThreadStack>& threads) {
  ProcessMemory memory(pid);
  if (!memory.Read<char>(python.runtime)) return "the kernel does not let the process read its children's memory";
  std::string problem;
  PythonReader reader(python, memory, table);
  for (const PythonThread& each : reader.Threads()) {
    const auto thread = std::ranges::find(threads, ThreadIdOf(each.pthread, memory), &pb::ThreadStack::id);
    if (thread == threads.end() || thread->stack() != 0) continue;
    const std::optional<uint32_t> stack = reader.StackOf(each, kTries);
    if (!stack) problem = "a thread's frames changed too quickly to be read";
    thread->set_stack(stack.value_or(0));
    thread->set_holds_gil(each.holds_gil);
    thread->set_collects_garbage(each.holds_gil && each.collecting);
  }
  return problem;
}

}  // namespace

pb::ProcessStacks DescribeAllThreads(const OwnPython* python) {
  pb::ProcessStacks result;
  StackTable table;
  std::vector<pid_t> pids = {getpid()};
  for (size_t i = 0; i < pids.size(); ++i) {
    Threads found = ListThreads(pids[i]);
    if (i > 0 && found.has_agent) continue;
    pids.insert(pids.end(), found.children.begin(), found.children.end());
    if (pids.size() > 1 + kMaxDescendants || result.threads_size() + found.threads.size() > kMaxListedThreads) {
      result.set_problem("some threads or child processes are left out, as there are too many");
      pids.resize(std::min(pids.size(), 1 + kMaxDescendants));
      found.threads.resize(std::min(found.threads.size(), kMaxListedThreads - result.threads_size()));
    }
    const std::optional<Python> own = python == nullptr ? std::nullopt
                                      : i == 0          ? *python
                                                        : FindPythonIn(pids[i], *python);
    if (const std::string problem = own ? AddStacks(pids[i], *own, table, found.threads) : ""; !problem.empty())
      result.set_problem(problem);
    for (pb::ThreadStack& thread : found.threads) {
      if (i > 0) thread.set_child(pids[i]);
      *result.add_threads() = std::move(thread);
    }
  }
  *result.mutable_table() = table.message();
  return result;
}

}  // namespace ndtrace::stacks
