#include "daemon/timeline/matching/unnamed_communication.h"

#include <algorithm>
#include <set>

#include "base/clock.h"
#include "daemon/digest/call_sampler.h"

namespace ndtrace {
namespace {

// Waiting that is less than this share of every rank's time hides nothing worth a finding.
constexpr double kLeastShareOfRank = 0.01;
// Over NVLink a collective's ends lie within a few microseconds, and old traces round to one.
constexpr int64_t kEndsDifferNs = 10 * kMicrosecond;
// Starts are apart from this on, and the ends are then together if they are this many times closer.
constexpr int64_t kStartsApartNs = 50 * kMicrosecond;
constexpr int64_t kEndsCloser = 8;
// One call in ten ends together by chance, so a few must, and nearly all.
constexpr int kFewestCallsApart = 4;
constexpr double kNearlyAll = 0.75;
// About what NTP leaves between hosts' wall clocks.
constexpr int64_t kWallClocksDifferNs = 50 * kMillisecond;
constexpr size_t kProbedRanks = 4;
constexpr size_t kNearbyRanks = 32;

// One rank's calls of a kernel.
struct KernelOnRank {
  const Rank* rank;
  const pb::KernelTotal* total;

  double mean_ns() const { return Share(total->total_ns(), total->count()); }
};

enum class Ending : uint8_t { kApart, kTogether, kTogetherAfterWaiting };

// The two ranks' clocks may differ by up to `bound_ns`. Starts and ends each get the offset that suits them best, so
// that no offset can pass for a wait.
Ending CompareEnds(std::span<const SampledCall> own, std::span<const SampledCall> other, int64_t bound_ns) {
  std::vector<int64_t> starts_ns, ends_ns, durations_ns;
  for (const SampledCall& call : own) {
    const SampledCall& nearest = *std::ranges::min_element(
        other, {}, [&](const SampledCall& each) { return std::abs(each.end_ns - call.end_ns); });
    const int64_t slack_ns = bound_ns + kEndsDifferNs;
    if (nearest.start_ns > call.end_ns + slack_ns || call.start_ns > nearest.end_ns + slack_ns) continue;
    starts_ns.push_back(nearest.start_ns - call.start_ns);
    ends_ns.push_back(nearest.end_ns - call.end_ns);
    durations_ns.push_back(call.end_ns - call.start_ns);
  }
  if (2 * ends_ns.size() < std::min(own.size(), other.size())) return Ending::kApart;
  const int64_t start_offset_ns = std::clamp(Median(starts_ns), -bound_ns, bound_ns);
  const int64_t end_offset_ns = std::clamp(Median(ends_ns), -bound_ns, bound_ns);
  int together = 0, apart = 0, waited = 0;
  for (size_t i = 0; i < ends_ns.size(); ++i) {
    const int64_t start_ns = std::abs(starts_ns[i] - start_offset_ns), end_ns = std::abs(ends_ns[i] - end_offset_ns);
    together += end_ns <= std::max(kEndsDifferNs, std::max(start_ns, durations_ns[i]) / kEndsCloser);
    if (start_ns < kStartsApartNs) continue;
    ++apart;
    waited += end_ns <= std::max(kEndsDifferNs, start_ns / kEndsCloser);
  }
  // One kernel may serve several groups, and over sockets some ends lie milliseconds apart.
  if (2 * together < std::ssize(ends_ns)) return Ending::kApart;
  return waited >= kFewestCallsApart && waited >= kNearlyAll * apart ? Ending::kTogetherAfterWaiting
                                                                     : Ending::kTogether;
}

// Judges one kernel. Its groups are unknown, so a few ranks each look for a partner.
class KernelEnds {
 public:
  KernelEnds(const RecordedJob& job, std::span<const RankClock> clocks, std::span<const KernelOnRank> ranks)
      : job_(job), clocks_(clocks), ranks_(ranks) {}

  bool Communicates() {
    // The ranks that wait longest, the one that they may be waiting for, and some from all over the job.
    std::vector<size_t> by_mean(ranks_.size());
    for (size_t i = 0; i < by_mean.size(); ++i) by_mean[i] = i;
    std::ranges::stable_sort(by_mean, std::greater(), [&](size_t i) { return ranks_[i].mean_ns(); });
    std::set<size_t> probes = {by_mean.back()};
    for (size_t i = 0; i < std::min(kProbedRanks, ranks_.size()); ++i) {
      probes.insert({by_mean[i], i * ranks_.size() / kProbedRanks});
    }
    size_t partnered = 0;
    bool waited = false;
    for (const size_t probe : probes) {
      Ending best = Ending::kApart;
      for (const size_t other : CandidatesFor(probe, probes)) best = std::max(best, Compare(probe, other));
      partnered += best != Ending::kApart;
      waited |= best == Ending::kTogetherAfterWaiting;
    }
    return waited && partnered >= kNearlyAll * probes.size();
  }

 private:
  // A group's members are neighbours, or lie a stride apart that is a multiple of the inner axes' sizes.
  std::set<size_t> CandidatesFor(size_t probe, std::set<size_t> candidates) const {
    const auto add = [&](size_t distance) {
      if (distance <= probe) candidates.insert(probe - distance);
      if (probe + distance < ranks_.size()) candidates.insert(probe + distance);
    };
    for (size_t distance = 1; distance < kNearbyRanks; ++distance) add(distance);
    for (size_t distance = kNearbyRanks; distance < ranks_.size(); distance *= 2) add(distance), add(distance / 2 * 3);
    candidates.erase(probe);
    return candidates;
  }

  // On job time.
  std::vector<SampledCall> CallsOf(size_t i) {
    const auto [calls, is_new] = calls_.try_emplace(i);
    if (!is_new) return calls->second;
    calls->second = SampledCalls(*ranks_[i].total);
    for (SampledCall& call : calls->second) {
      const int64_t offset_ns = clocks_[ranks_[i].rank->index].to_job.OffsetAt(call.end_ns);
      call = {call.start_ns + offset_ns, call.end_ns + offset_ns};
    }
    return calls->second;
  }

  std::optional<int64_t> BoundBetween(const Rank& a, const Rank& b) const {
    const auto clock_id = [&](const Rank& rank) { return job_.capture.parts[rank.part].manifest.clock_id(); };
    if (job_.options.correct_clocks && !clock_id(a).empty() && clock_id(a) == clock_id(b)) {
      return a.head().clock_uncertainty_ns() + b.head().clock_uncertainty_ns();
    }
    const std::optional<int64_t>&first = clocks_[a.index].bound_ns, &second = clocks_[b.index].bound_ns;
    return first && second ? std::optional(*first + *second) : std::nullopt;
  }

  Ending Compare(size_t a, size_t b) {
    const std::vector<SampledCall> own = CallsOf(a), other = CallsOf(b);
    if (own.empty() || other.empty()) return Ending::kApart;
    if (const std::optional<int64_t> bound_ns = BoundBetween(*ranks_[a].rank, *ranks_[b].rank)) {
      return CompareEnds(own, other, *bound_ns);
    }
    // Ends that coincide on clocks of unknown error show that the clocks agree, too.
    return std::max(CompareEnds(own, other, 0), CompareEnds(own, other, kWallClocksDifferNs));
  }

  const RecordedJob& job_;
  const std::span<const RankClock> clocks_;
  const std::span<const KernelOnRank> ranks_;
  absl::flat_hash_map<size_t, std::vector<SampledCall>> calls_;
};

}  // namespace

std::vector<std::string> InferCommunicationKernels(const RecordedJob& job, std::span<const RankClock> clocks) {
  // Times that an importer has made up say nothing of behaviour.
  if (!job.capabilities.every_kernel || !job.capabilities.continuous_time) return {};
  absl::flat_hash_map<std::string_view, std::vector<KernelOnRank>, std::hash<std::string_view>> by_name;
  for (const Rank& rank : job.ranks) {
    for (const pb::KernelTotal& total : rank.head().kernel_totals()) {
      if (!total.sampled_end_ns().empty()) by_name[rank.name(total.name())].push_back({&rank, &total});
    }
  }
  const auto is_costly = [](const KernelOnRank& each) {
    return Share(each.total->total_ns(), each.rank->span_ns()) >= kLeastShareOfRank;
  };
  std::vector<std::string> names;
  for (const auto& [name, ranks] : by_name) {
    if (ranks.size() > 1 && std::ranges::any_of(ranks, is_costly) && KernelEnds(job, clocks, ranks).Communicates()) {
      names.emplace_back(name);
    }
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace ndtrace
