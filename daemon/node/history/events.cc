#include "daemon/node/history/events.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/hash.h"
#include "base/system.h"
#include "base/text.h"
#include "daemon/output/sentences.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxSummaryBytes = 2000;
constexpr size_t kMaxEventFieldBytes = 512;
constexpr size_t kHangFindingsInEvent = 3;
constexpr int kReportFindingsAsEvents = 4;
// Other findings, such as an uneven pipeline, are about the job's work and no fault of a host.
constexpr std::string_view kFindingsWithCulprits[] = {"slow_gpu", "slow_host", "slow_link"};

pb::Event NewEvent(pb::Event::Kind kind, std::string_view cause, std::string summary) {
  pb::Event event;
  event.set_id(RandomId());
  event.set_kind(kind);
  event.set_cause(std::string(cause));
  event.set_summary(std::move(summary));
  return event;
}

void AddCulprit(int rank, const std::string& host, const std::string& gpu, pb::Event& event) {
  if (event.culprits_size() == kMaxCulprits) return event.set_omitted_culprits(event.omitted_culprits() + 1);
  pb::RankPlace& place = *event.add_culprits();
  if (rank >= 0) place.set_rank(rank);
  place.set_host(host);
  place.set_gpu(gpu);
}

bool HaveSameCulprits(const pb::Event& a, const pb::Event& b) {
  return std::ranges::equal(a.culprits(), b.culprits(), {}, &pb::RankPlace::rank, &pb::RankPlace::rank);
}

void CutText(std::string& text, size_t most) { text.resize(std::min(text.size(), most)); }

void CutToSize(pb::Event& event) {
  CutText(*event.mutable_summary(), kMaxSummaryBytes);
  for (std::string* text : {event.mutable_host(), event.mutable_cause(), event.mutable_report()}) {
    CutText(*text, kMaxEventFieldBytes);
  }
  while (event.culprits_size() > kMaxCulprits) event.mutable_culprits()->RemoveLast();
  for (pb::RankPlace& culprit : *event.mutable_culprits()) {
    for (std::string* text : {culprit.mutable_host(), culprit.mutable_gpu()}) CutText(*text, kMaxEventFieldBytes);
  }
}

// The first and the latest events stay. A failing device repeats itself, so its events go before the others.
void OmitOneEvent(pb::JobRecord& record) {
  auto& events = *record.mutable_events();
  const auto first = events.begin() + kMaxEventsOfAJob / 4, last = events.end() - kMaxEventsOfAJob / 4;
  const auto found = std::find_if(first, last, [](const auto& each) { return each.kind() == pb::Event::HARDWARE; });
  events.erase(found != last ? found : first);
  record.set_omitted_events(record.omitted_events() + 1);
}

}  // namespace

pb::Event DeviceEvent(const pb::HardwareEvent& hardware, const std::string& host) {
  const std::string device =
      hardware.has_gpu() ? absl::StrCat("GPU ", hardware.gpu().index()) : "Port " + hardware.port();
  pb::Event event =
      NewEvent(pb::Event::HARDWARE, hardware.kind(), absl::StrCat(device, " of ", host, ": ", hardware.text(), "."));
  event.set_host(host);
  event.set_wall_ns(hardware.wall_ns());
  event.set_xid(hardware.xid());
  AddCulprit(kNoRank, host, hardware.gpu().uuid(), event);
  return event;
}

pb::Event StallEvent(const Hang& hang) {
  pb::Event event = NewEvent(pb::Event::STALL, hang.findings.empty() ? "" : hang.findings.front().cause, hang.summary);
  for (size_t i = 0; i < hang.findings.size(); ++i) {
    const HangFinding& finding = hang.findings[i];
    if (i < kHangFindingsInEvent) absl::StrAppend(event.mutable_summary(), " ", finding.summary);
    for (const GlobalRank rank : finding.ranks) {
      const bool listed = event.culprits_size() < kMaxCulprits;
      const auto root = listed ? std::ranges::find(finding.roots, rank, &HangRoot::rank) : finding.roots.end();
      AddCulprit(rank, root != finding.roots.end() ? root->host : "", root != finding.roots.end() ? root->gpu : "",
                 event);
    }
  }
  return event;
}

pb::Event SlowdownEvent(int64_t usual_ns, int64_t step_ns) {
  pb::Event event = NewEvent(pb::Event::SLOWDOWN, "",
                             absl::StrCat("Step time rose by ", FormatShare(Share(step_ns, usual_ns) - 1), ", from ",
                                          FormatDuration(usual_ns), " to ", FormatDuration(step_ns), "."));
  event.set_usual_step_ns(usual_ns);
  event.set_step_ns(step_ns);
  return event;
}

pb::Event StragglerEvent(const pb::StragglerCheck& check) {
  pb::Event event = NewEvent(pb::Event::STRAGGLER, "", check.summary());
  for (const pb::RankPlace& each : check.ranks()) {
    AddCulprit(each.has_rank() ? each.rank() : -1, each.host(), each.gpu(), event);
  }
  return event;
}

pb::Event RecoveryEvent(const pb::Event& ended) {
  const char* summary = ended.kind() == pb::Event::STALL      ? "The job is making progress again."
                        : ended.kind() == pb::Event::SLOWDOWN ? "Step time is back to what it was."
                                                              : "No rank is steadily last to enqueue any more.";
  pb::Event event = NewEvent(pb::Event::RECOVERY, "", summary);
  event.set_id(MixBits(ended.id(), pb::Event::RECOVERY));  // So hosts that notice it apart make the same event.
  event.set_recovered(ended.kind());
  return event;
}

pb::Events FindingEvents(const Timeline& timeline, const Report& report) {
  pb::Events events;
  for (const Finding& finding : report.findings) {
    if (events.events_size() == kReportFindingsAsEvents) break;
    pb::Event& event = *events.add_events() =
        NewEvent(pb::Event::FINDING, finding.kind, FindingSummary(timeline, finding));
    if (std::ranges::count(kFindingsWithCulprits, finding.kind) == 0) continue;
    for (const int index : finding.ranks.indices) {
      const Rank& rank = timeline.ranks[index];
      AddCulprit(rank.rank, rank.host, rank.gpu_uuid, event);
    }
  }
  return events;
}

const pb::Event* OpenEvent(const pb::JobCondition& condition, pb::Event::Kind kind) {
  if (kind == pb::Event::STALL && condition.has_stall()) return &condition.stall();
  if (kind == pb::Event::SLOWDOWN && condition.has_slowdown()) return &condition.slowdown();
  if (kind == pb::Event::STRAGGLER && condition.has_straggler()) return &condition.straggler();
  return nullptr;
}

bool IsNews(const pb::JobRecord& record, const pb::Event& event, double threshold) {
  const pb::Event* open = OpenEvent(record.condition(), event.kind());
  const auto repeats = [&](const pb::Event& earlier) {
    // Each sample of a job with a lasting fault has the same finding.
    return earlier.id() == event.id() || (event.kind() == pb::Event::FINDING && earlier.kind() == event.kind() &&
                                          earlier.cause() == event.cause() && HaveSameCulprits(earlier, event));
  };
  if (std::ranges::any_of(record.events(), repeats)) return false;
  if (open == nullptr) return true;
  if (event.kind() == pb::Event::STRAGGLER) return !HaveSameCulprits(*open, event);
  // Hosts may count steps of different lengths, so only ratios can be compared.
  return event.kind() == pb::Event::SLOWDOWN && Share(event.step_ns(), event.usual_step_ns()) >
                                                    Share(open->step_ns(), open->usual_step_ns()) * (1 + threshold);
}

void AddEvent(pb::Event event, pb::JobRecord& record) {
  if (std::ranges::count(record.events(), event.id(), &pb::Event::id) > 0) return;
  CutToSize(event);
  pb::JobCondition& condition = *record.mutable_condition();
  if (event.kind() == pb::Event::STALL) *condition.mutable_stall() = event;
  if (event.kind() == pb::Event::SLOWDOWN) *condition.mutable_slowdown() = event;
  if (event.kind() == pb::Event::STRAGGLER) *condition.mutable_straggler() = event;
  if (event.recovered() == pb::Event::STALL) condition.clear_stall();
  if (event.recovered() == pb::Event::SLOWDOWN) condition.clear_slowdown();
  if (event.recovered() == pb::Event::STRAGGLER) condition.clear_straggler();
  *record.add_events() = std::move(event);
  if (record.events_size() > kMaxEventsOfAJob) OmitOneEvent(record);
}

}  // namespace ndtrace
