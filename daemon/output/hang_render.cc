#include "daemon/output/hang_render.h"

#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/text.h"
#include "daemon/output/clock_time.h"
#include "daemon/output/next_action.h"
#include "daemon/output/stacks_render.h"
#include "daemon/timeline/job/warnings.h"

namespace ndtrace {
namespace {

using HangJson = nlohmann::ordered_json;

constexpr size_t kHangFindingsShown = 16;

template <typename T>
HangJson ValueOrNull(const std::optional<T>& value) {
  return value ? HangJson(*value) : HangJson();
}

HangJson TextOrNull(const std::string& text) { return text.empty() ? HangJson() : HangJson(Printable(text)); }

HangJson EventsJson(const Hang& hang) {
  HangJson list = HangJson::array();
  for (const HangEvent& each : hang.events) {
    const pb::HardwareEvent& event = each.event;
    list.push_back({{"kind", Printable(event.kind())},
                    {"text", Printable(event.text())},
                    {"host", Printable(each.host)},
                    {"ranks", each.ranks},
                    {"gpu", TextOrNull(event.gpu().uuid())},
                    {"gpu_index", event.has_gpu() ? HangJson(event.gpu().index()) : HangJson()},
                    {"pci_address", TextOrNull(event.gpu().pci_address())},
                    {"port", TextOrNull(event.port())},
                    {"after_last_operation_ns", each.after_last_operation_ns}});
  }
  return list;
}

HangJson RootJson(const HangRoot& root) {
  HangJson operation;
  if (root.operation) {
    operation = {{"function", root.operation->function},
                 {"sequence", root.operation->sequence},
                 {"bytes", ValueOrNull(root.operation->bytes)},
                 {"communicator", absl::StrFormat("%016x", root.operation->communicator)},
                 {"group", root.operation->group},
                 {"peer", ValueOrNull(root.operation->peer)}};
  }
  HangJson json = {{"rank", root.rank},
                   {"host", Printable(root.host)},
                   {"pid", root.pid},
                   {"gpu", Printable(root.gpu)},
                   {"gpu_index", ValueOrNull(root.gpu_index)},
                   {"pci_address", TextOrNull(root.pci_address)},
                   {"xid", ValueOrNull(root.xid)},
                   {"operation", operation},
                   {"kernel", TextOrNull(root.kernel)}};
  const bool has_main = !root.threads.empty() && root.threads[0].role == FoldedThread::kMain;
  json["stack"] = has_main ? StackJson(root.threads[0].stack) : HangJson();
  json["threads"] = ThreadsJson(root.threads);
  return json;
}

// The user's line in the first root's main thread, or nothing.
std::string CodeOfFirstRoot(const Hang& hang) {
  if (hang.findings.empty() || hang.findings.front().roots.empty()) return "";
  const HangRoot& root = hang.findings.front().roots.front();
  if (root.threads.empty() || root.threads[0].role != FoldedThread::kMain || root.threads[0].stack.empty()) return "";
  if (const FoldedThread* loading = root.ThreadInLoader(); loading != nullptr && loading->role != FoldedThread::kMain) {
    return absl::StrCat(MostTellingFrame(loading->stack).Describe(), ", where a worker of rank ", root.rank,
                        "'s data loader stands.");
  }
  const char* deed = !hang.of_dumps                                   ? " stands"
                     : hang.findings.front().cause == "never_entered" ? " called its last operation"
                                                                      : " called its first unfinished operation";
  return absl::StrCat(MostTellingFrame(root.threads[0].stack).Describe(), ", where rank ", root.rank, deed, ".");
}

std::string HangThreadsText(const Hang& hang) {
  constexpr size_t kRootsShown = 3, kThreadsOfARootShown = 4, kOthersShown = 3;
  std::string text;
  size_t roots = 0, left_out = 0;
  const auto add = [&](const std::vector<FoldedThread>& threads, size_t most) {
    for (size_t i = 0; i < threads.size() && i < most; ++i) text += ThreadText(threads[i]);
    left_out += threads.size() - std::min(most, threads.size());
  };
  for (const HangFinding& finding : hang.findings) {
    for (const HangRoot& root : finding.roots) add(root.threads, roots++ < kRootsShown ? kThreadsOfARootShown : 0);
  }
  add(hang.other_threads, kOthersShown);
  if (left_out > 0) absl::StrAppend(&text, "  ... ", left_out, " more, which `ndtrace-cli stacks` shows\n");
  return text.empty() ? "" : "\nWhere they stand\n" + text;
}

}  // namespace

std::string RenderText(const Hang& hang) {
  std::string text;
  const auto line = [&](const auto&... pieces) { absl::StrAppend(&text, Printable(absl::StrCat(pieces...)), "\n"); };
  line("Job '", hang.job, "', attempt ", hang.attempt, ", ", Plural(hang.ranks, "rank"), ": ", hang.state, ".");
  line(hang.summary);
  if (hang.last_operation_wall_ns != 0) {
    line("The last operation was at ", FormatClockTime(hang.last_operation_wall_ns),
         hang.of_dumps ? "" : "; this is as of " + FormatClockTime(hang.taken_wall_ns), ".");
  }
  if (!hang.findings.empty()) line("");
  std::vector<GlobalRank> further;
  for (size_t i = 0; i < hang.findings.size(); ++i) {
    const HangFinding& finding = hang.findings[i];
    if (i < kHangFindingsShown || finding.ranks.empty()) {
      line(finding.summary);
    } else {
      further.insert(further.end(), finding.ranks.begin(), finding.ranks.end());
    }
  }
  if (!further.empty()) line("Further roots, which --json describes: ", NameRanks(further), ".");
  if (!hang.victims.empty()) line("Held up by that: ", NameRanks(hang.victims), ".");
  if (const std::string code = CodeOfFirstRoot(hang); !code.empty()) line("Code: ", code);
  if (!hang.findings.empty()) line("Next: ", NextAction(hang, hang.findings.front()));
  text += HangThreadsText(hang);
  if (!hang.failed_hosts.empty() || !hang.warnings.empty()) line("");
  std::map<std::string, std::vector<std::string>> by_problem;
  for (const auto& [host, problem] : hang.failed_hosts) by_problem[problem].push_back(host);
  for (const auto& [problem, hosts] : by_problem) line("No answer from ", ListSome(hosts), ": ", problem);
  for (const std::string& warning : hang.warnings) line(warning);
  return text;
}

std::string RenderJson(const Hang& hang, const std::string& capture) {
  HangJson findings = HangJson::array(), hosts = HangJson::array(), failed = HangJson::array();
  HangJson warnings = HangJson::array();
  for (const HangFinding& finding : hang.findings) {
    HangJson roots = HangJson::array();
    for (const HangRoot& root : finding.roots) roots.push_back(RootJson(root));
    findings.push_back({{"kind", "hang"},
                        {"cause", finding.cause},
                        {"ranks", finding.ranks},
                        {"candidates", finding.candidates},
                        {"summary", Printable(finding.summary)},
                        {"next", NextAction(hang, finding)},
                        {"roots", roots}});
  }
  for (const auto& [host, problem] : hang.failed_hosts) {
    hosts.push_back(Printable(host));
    failed.push_back({{"host", Printable(host)}, {"problem", Printable(problem)}});
  }
  for (const std::string& warning : hang.warnings) warnings.push_back(Printable(warning));
  HangJson document = {{"job", Printable(hang.job)}, {"attempt", hang.attempt},
                       {"state", hang.state},        {"summary", Printable(hang.summary)},
                       {"quiet_ns", hang.quiet_ns},  {"findings", findings},
                       {"victims", hang.victims},    {"failed_hosts", failed}};
  document["time"] = ClockTimeJson<HangJson>(hang.taken_wall_ns);
  document["last_operation"] = ClockTimeJson<HangJson>(hang.last_operation_wall_ns);
  if (hang.of_dumps) document["quiet_ns"] = nullptr;
  document["other_threads"] = ThreadsJson(hang.other_threads);
  document["hardware_events"] = EventsJson(hang);
  document["quality"] = {{"lost_records", hang.lost_operations},
                         {"missing_ranks", hang.missing_ranks},
                         {"missing_hosts", hosts},
                         {"warnings", warnings}};
  if (!capture.empty()) document["capture"] = Printable(capture);
  return document.dump(2) + "\n";
}

}  // namespace ndtrace
