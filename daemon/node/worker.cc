#include "daemon/node/worker.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <new>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/fd.h"
#include "base/statistics.h"
#include "base/status.h"
#include "daemon/digest/digest_file.h"
#include "daemon/node/history/events.h"
#include "daemon/output/render.h"
#include "daemon/output/sentences.h"
#include "daemon/timeline/steps/rank_steps.h"
#include "daemon/timeline/summary_writer.h"

namespace ndtrace {
namespace {

// The child's arguments are this word, the task, the memory limit in MiB and the part's folder.
constexpr char kWorkerCommand[] = "internal-worker";
constexpr char kDigestTask[] = "digest";
constexpr char kReportTask[] = "report";
constexpr char kCountTask[] = "count-steps";
constexpr char kFindingsFile[] = "findings";  // It holds a pb::Events.
// The process with the most records may be no training rank.
constexpr size_t kProcessesTried = 3;

// Returns what the child printed, which is its answer or its error.
absl::StatusOr<std::string> AskWorker(const char* task, const std::filesystem::path& part, uint64_t memory_mib) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  const Fd output(ends[0]);
  Fd input(ends[1]);
  const std::string limit = absl::StrCat(memory_mib);
  const std::array<const char*, 6> arguments = {
      program_invocation_short_name, kWorkerCommand, task, limit.c_str(), part.c_str(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.get(), STDOUT_FILENO);
  pid_t child = 0;
  const int error =
      posix_spawn(&child, "/proc/self/exe", &actions, nullptr, const_cast<char**>(arguments.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot start the process that reads the recording");
  close(input.Release());

  std::string message;
  std::array<char, 512> buffer{};
  for (ssize_t size = 0; (size = read(output.get(), buffer.data(), buffer.size())) > 0;) {
    if (message.size() < buffer.size()) message.append(buffer.data(), size);
  }
  int result = 0;
  if (waitpid(child, &result, 0) != child) {
    return absl::ErrnoToStatus(errno, "lost the process that reads the recording");
  }
  if (WIFEXITED(result) && WEXITSTATUS(result) == 0) return message;
  if (WIFEXITED(result)) return absl::InternalError(absl::StripAsciiWhitespace(message));
  return absl::ResourceExhaustedError(absl::StrCat("the process that reads the recording died of signal ",
                                                   WTERMSIG(result), "; it may need more than ", memory_mib, " MiB"));
}

// This takes the median, as CUPTI has a buffer for each thread, and the latest steps may yet lack one thread's kernels.
uint64_t OperationsInAStep(const Digest& digest, const StepBounds& bounds) {
  std::vector<uint64_t> counts;
  for (const StepBounds::Step& step : bounds.steps) {
    const auto first = std::ranges::lower_bound(digest.operations, step.first_span, {}, &SpanOperation::span);
    const auto end = std::ranges::lower_bound(digest.operations, step.end_span, {}, &SpanOperation::span);
    counts.push_back(std::count_if(first, end, [](const SpanOperation& operation) {
      return operation.large() && operation.lane <= SpanOperation::kReplayed;
    }));
  }
  return Median(counts);
}

// Counts for one process of the part, since ranks keep in step.
absl::StatusOr<StepCount> CountStepsInPart(const std::filesystem::path& part) {
  NDT_ASSIGN_OR_RETURN(std::vector<ProcessFiles> processes, ListProcesses(part));
  std::sort(processes.begin(), processes.end(),
            [](const auto& a, const auto& b) { return a.segment_bytes > b.segment_bytes; });
  processes.resize(std::min(processes.size(), kProcessesTried));
  for (const ProcessFiles& files : processes) {
    NDT_ASSIGN_OR_RETURN(const std::vector<LazyDigest> digests, OpenDigests(files));
    for (const LazyDigest& lazy : digests) {
      NDT_ASSIGN_OR_RETURN(Digest digest, lazy.ReadRows());
      digest.head = lazy.head;
      const StepBounds bounds =
          FindSteps(digest, FindDeclarations(digest, /*use_ranges=*/true), /*continuous_time=*/true);
      if (bounds.steps.empty()) continue;
      return StepCount{files.instance, bounds.steps.size(), bounds.steps.back().end_ns - bounds.steps.front().start_ns,
                       OperationsInAStep(digest, bounds), bounds.source == "period"};
    }
  }
  return StepCount();
}

absl::Status ReplaceText(const std::filesystem::path& path, const std::string& text) {
  const std::string temporary = path.string() + ".tmp";
  std::ofstream file(temporary);
  file << text;
  file.close();
  if (file && rename(temporary.c_str(), path.c_str()) == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot write " + path.string());
}

absl::StatusOr<std::string> WriteReports(const std::filesystem::path& capture) {
  NDT_ASSIGN_OR_RETURN(const Timeline timeline, Timeline::Open(capture, {}));
  NDT_ASSIGN_OR_RETURN(const Report report, Analyse(timeline));
  NDT_RETURN_IF_ERROR(ReplaceText(capture / "report.json", RenderJson(timeline, report, capture)));
  NDT_RETURN_IF_ERROR(ReplaceText(capture / kReportText, RenderText(timeline, report)));
  NDT_RETURN_IF_ERROR(ReplaceText(capture / kFindingsFile, FindingEvents(timeline, report).SerializeAsString()));
  return VerdictSentences(timeline, report).front();
}

absl::StatusOr<std::string> DoTask(std::string_view task, const std::filesystem::path& part) {
  if (task == kReportTask) return WriteReports(part);
  if (task == kCountTask) {
    NDT_ASSIGN_OR_RETURN(const StepCount count, CountStepsInPart(part));
    return absl::StrCat(count.instance, " ", count.steps, " ", count.span_ns, " ", count.operations, " ",
                        count.by_period);
  }
  if (task != kDigestTask) return absl::InvalidArgumentError("there is no such task");
  NDT_RETURN_IF_ERROR(WriteDigests(part));
  WriteSummaries(part).IgnoreError();  // Without them a report only takes longer.
  return "";
}

absl::StatusOr<StepCount> CountStepsInChild(const std::filesystem::path& part, uint64_t memory_mib) {
  NDT_ASSIGN_OR_RETURN(const std::string answer, AskWorker(kCountTask, part, memory_mib));
  StepCount count;
  if (std::istringstream(answer) >> count.instance >> count.steps >> count.span_ns >> count.operations >>
      count.by_period) {
    return count;
  }
  return absl::InternalError("the process that counts steps gave no answer");
}

}  // namespace

pb::Events ReadFindings(const std::filesystem::path& capture) {
  const Fd file(open((capture / kFindingsFile).c_str(), O_RDONLY | O_CLOEXEC));
  pb::Events findings;
  return file.valid() && findings.ParseFromFileDescriptor(file.get()) ? findings : pb::Events();
}

std::optional<int> RunIfWorker(int argc, char** argv) {
  uint32_t memory_mib = 0;
  if (argc != 5 || argv[1] != std::string_view(kWorkerCommand) || !absl::SimpleAtoi(argv[3], &memory_mib)) {
    return std::nullopt;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
#ifndef NDTRACE_SANITIZED  // A sanitizer's shadow memory counts as data, and takes terabytes.
  rlimit limit{};
  getrlimit(RLIMIT_DATA, &limit);
  limit.rlim_cur = std::min(limit.rlim_cur, rlim_t{memory_mib} << 20);
  setrlimit(RLIMIT_DATA, &limit);
#endif
  try {
    const absl::StatusOr<std::string> answer = DoTask(argv[2], argv[4]);
    std::fputs((answer.ok() ? *answer : absl::StrCat(answer.status().message())).c_str(), stdout);
    return answer.ok() ? 0 : 1;
  } catch (const std::bad_alloc&) {
    std::printf("reading the recording needs more than %u MiB (ndtraced --digest-memory-mib)", memory_mib);
    return 1;
  }
}

void UseWorkerProcesses(uint64_t memory_mib, NodeOptions& options) {
  options.write_digests = [=](const auto& part) { return AskWorker(kDigestTask, part, memory_mib).status(); };
  options.count_steps = [=](const auto& part) { return CountStepsInChild(part, memory_mib); };
  options.write_report = [=](const auto& capture) { return AskWorker(kReportTask, capture, memory_mib); };
}

}  // namespace ndtrace
