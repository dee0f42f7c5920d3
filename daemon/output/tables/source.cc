#include "daemon/output/tables/source.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/output/export/export.h"
#include "daemon/output/export/scope.h"
#include "daemon/timeline/job/warnings.h"

namespace ndtrace {

absl::Status TableSource::Open(const TablesRequest& request) {
  TimelineOptions options = {.mesh = request.mesh,
                             .ignore_ranges = !request.ignore_ranges.empty(),
                             .correct_clocks = request.raw_clocks.empty()};
  if (uint32_t attempt = 0; absl::SimpleAtoi(request.attempt, &attempt)) options.attempt = attempt;
  NDT_ASSIGN_OR_RETURN(timeline, Timeline::Open(request.capture, options));
  const std::vector<Part>& parts = timeline.capture.parts;
  job = Printable(parts.front().manifest.job());
  for (const Part& part : parts) hosts.push_back(Printable(part.manifest.host()));
  capture = absl::StrFormat("%016x", parts[timeline.ranks.front().part].manifest.part());
  if (!request.fetched.empty()) NDT_RETURN_IF_ERROR(AddFetched(request.fetched));
  for (const Rank& rank : timeline.ranks) has_kernels.push_back(!rank.files.segments.empty());
  return Choose(request);
}

absl::Status TableSource::AddFetched(const std::string& folder) {
  NDT_ASSIGN_OR_RETURN(const Capture fetched, OpenCapture(folder));
  for (const ProcessFiles& files : fetched.parts.front().processes) {
    for (Rank& rank : timeline.ranks) {
      if (rank.files.instance != files.instance || !rank.files.segments.empty()) continue;
      if (files.segment_bytes != rank.head().segment_bytes()) {
        return absl::FailedPreconditionError(
            "the recording has gone on since this capture was saved; end it with `ndtrace-cli stop`, and export that");
      }
      rank.files.segments = files.segments;
    }
  }
  return absl::OkStatus();
}

absl::Status TableSource::Choose(const TablesRequest& request) {
  chosen.resize(timeline.ranks.size());
  std::iota(chosen.begin(), chosen.end(), 0);
  if (!request.ranks.empty()) return KeepSelectedRanks(timeline, request.ranks, chosen);
  if (request.host.empty()) return absl::OkStatus();
  std::erase_if(chosen, [&](size_t index) { return timeline.ranks[index].host != request.host; });
  if (!chosen.empty()) return absl::OkStatus();
  std::vector<std::string> held = hosts;
  held.erase(std::unique(held.begin(), held.end()), held.end());
  return absl::NotFoundError(absl::StrCat("the capture has no rank on the host '", request.host,
                                          "'; with --host, choose among ", ListSome(held)));
}

void TableSource::Note(const std::string& text) {
  const absl::MutexLock lock(&mutex_);
  notes_.insert(text);
}

std::vector<std::string> TableSource::Notes() const {
  const absl::MutexLock lock(&mutex_);
  std::vector<std::string> notes(notes_.begin(), notes_.end());
  notes.insert(notes.end(), timeline.warnings.begin(), timeline.warnings.end());
  for (std::string& note : notes) note = Printable(note);
  return notes;
}

void TableSource::NoteLackingKernels(const char* remedy) {
  std::vector<size_t> lacking = chosen;
  std::erase_if(lacking, [&](size_t index) { return has_kernels[index]; });
  if (lacking.empty()) return;
  Note(absl::StrCat("The table kernels lacks ", NameRanks(GlobalRanks(timeline, lacking)),
                    ", whose kernels were not fetched. While the daemons hold the recording, ", remedy));
}

}  // namespace ndtrace
