#include "daemon/analysis/links.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/statistics.h"
#include "base/text.h"
#include "daemon/timeline/ranks.h"

namespace ndtrace {
namespace {

constexpr double kSlowLinkRatio = 2;
constexpr double kErraticRatio = 5;
// A link that lacks bandwidth takes about the same time each time. Delays that come and go have other causes, such as
// NCCL's proxy threads sharing a core.
constexpr double kSteadyRatio = 1.3;
constexpr int kFewestSamples = 3;
// Below this, an operation's time is latency and says little of the link.
constexpr double kFewestBytes = 64 << 10;

struct ComparedLink {
  const Link* link;
  std::vector<int> ranks;  // Indices.
  bool crosses_hosts;
  double ratio = 1;  // Its best against the usual best of its like.
  enum Verdict { kSound, kUnclear, kSlow } verdict = kSound;
  bool erratic = false;
};

std::vector<int> IndicesOf(const Timeline& timeline, const LinkKey& key) {
  std::vector<int> indices;
  for (const int rank : key.sender < 0 ? timeline.groups[key.group].members : std::vector{key.sender, key.receiver}) {
    const auto found = std::ranges::lower_bound(timeline.ranks, rank, {}, &Rank::rank);
    if (found != timeline.ranks.end() && found->rank == rank) indices.push_back(found - timeline.ranks.begin());
  }
  std::ranges::sort(indices);
  return indices;
}

// Links are alike if they do the same thing among as many ranks on as many hosts. Those with no like are left out.
std::vector<ComparedLink> CompareLinks(std::span<const Link> links, const Timeline& timeline) {
  std::map<std::array<size_t, 4>, std::vector<ComparedLink>> classes;
  for (const Link& link : links) {
    if (link.count < kFewestSamples || link.bytes < kFewestBytes) continue;
    std::vector<int> ranks = IndicesOf(timeline, link.key);
    std::set<std::string_view> hosts;
    for (const int index : ranks) hosts.insert(timeline.ranks[index].host);
    const std::array<size_t, 4> kind = {static_cast<size_t>(link.key.function),
                                        static_cast<size_t>(link.key.log2_bytes), ranks.size(), hosts.size()};
    classes[kind].push_back({&link, std::move(ranks), hosts.size() > 1});
  }
  std::vector<ComparedLink> compared;
  for (auto& [kind, members] : classes) {
    if (std::ranges::count(members, members.front().ranks, &ComparedLink::ranks) == members.size()) continue;
    std::vector<double> bests, sound_medians;
    bests.reserve(members.size());
    for (const ComparedLink& member : members) bests.push_back(member.link->best_ns_per_byte);
    // One rank may be in most of a small job's links.
    const double best = Quantile(bests, 0.25);
    for (const ComparedLink& member : members) {
      if (member.link->best_ns_per_byte < kSlowLinkRatio * best)
        sound_medians.push_back(member.link->median_ns_per_byte);
    }
    // Where sound links are often as slow as that, one that always was has merely been unlucky.
    const double unlucky = sound_medians.size() < 10 ? std::ranges::max(sound_medians) : Quantile(sound_medians, 0.9);
    for (ComparedLink& member : members) {
      const Link& link = *member.link;
      double doubt_ns = 0;
      for (const int index : link.key.sender < 0 ? std::vector<int>() : member.ranks) {
        doubt_ns += static_cast<double>(timeline.ranks[index].clock.bound_ns.value_or(kMaxDuration));
      }
      member.ratio = Share(link.best_ns_per_byte, best);
      const bool steady = link.median_ns_per_byte <= kSteadyRatio * link.best_ns_per_byte;
      const bool beyond_doubt = (link.best_ns_per_byte - kSteadyRatio * unlucky) * link.bytes > doubt_ns;
      if (member.ratio >= kSlowLinkRatio)
        member.verdict = steady && beyond_doubt ? ComparedLink::kSlow : ComparedLink::kUnclear;
      member.erratic = member.verdict != ComparedLink::kSlow && link.median_ns_per_byte >= kErraticRatio * best;
      compared.push_back(std::move(member));
    }
  }
  return compared;
}

std::string DescribeLink(const ComparedLink& link, const Inquiry& inquiry) {
  return absl::StrFormat("%s of %s among %s reaches %s/s at best, against %s/s on its like",
                         std::string(kFunctions[link.link->key.function]), FormatBytes(link.link->bytes),
                         NameRanks(inquiry.GlobalRanks(link.ranks)), FormatBytes(1e9 / link.link->best_ns_per_byte),
                         FormatBytes(link.ratio * 1e9 / link.link->best_ns_per_byte));
}

// The ranks that are in the most slow links, and in no sound one of the same reach.
std::vector<int> LikeliestRanks(std::span<const ComparedLink> slow, std::span<const ComparedLink> sound) {
  std::set<std::pair<int, bool>> cleared;
  for (const ComparedLink& link : sound) {
    for (const int rank : link.ranks) cleared.emplace(rank, link.crosses_hosts);
  }
  std::map<int, std::pair<int, int>> scores;
  std::set<std::vector<int>> counted;
  for (const ComparedLink& link : slow) {
    if (!counted.insert(link.ranks).second) continue;
    for (const int rank : link.ranks) {
      ++scores[rank].first;
      scores[rank].second += !cleared.contains({rank, link.crosses_hosts});
    }
  }
  std::pair<int, int> best;
  for (const auto& [rank, score] : scores) best = std::max(best, score);
  std::vector<int> ranks;
  for (const auto& [rank, score] : scores) {
    if (score == best) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

std::vector<Link> MeasureLinks(std::span<RankProfile> profiles) {
  std::map<LinkKey, LinkSamples> merged;
  for (RankProfile& profile : profiles) {
    for (const auto& [key, samples] : std::exchange(profile.links, {})) {
      LinkSamples& all = merged[key];
      all.ns_per_byte.insert(all.ns_per_byte.end(), samples.ns_per_byte.begin(), samples.ns_per_byte.end());
      all.bytes += samples.bytes;
      all.bus_bytes += samples.bus_bytes;
    }
  }
  std::vector<Link> links;
  for (const auto& [key, samples] : merged) {
    const int count = samples.ns_per_byte.size();
    links.push_back({key, count, samples.bytes / count, samples.bus_bytes / samples.bytes,
                     std::ranges::min(samples.ns_per_byte), Median(samples.ns_per_byte)});
  }
  return links;
}

void FindSlowLinks(std::span<const Link> links, Inquiry& inquiry) {
  std::vector<ComparedLink> compared = CompareLinks(links, inquiry.timeline), slow, sound;
  // Ranks that are quick together at any size are not slow together.
  std::set<std::vector<int>> quick;
  for (const ComparedLink& link : compared) {
    if (link.verdict == ComparedLink::kSound) quick.insert(link.ranks);
  }
  std::vector<int> erratic;
  for (const ComparedLink& link : compared) {
    if (link.erratic) erratic.insert(erratic.end(), link.ranks.begin(), link.ranks.end());
    if (link.verdict == ComparedLink::kSound) sound.push_back(link);
    if (link.verdict == ComparedLink::kSlow && !quick.contains(link.ranks)) slow.push_back(link);
  }
  if (!erratic.empty()) {
    inquiry.caveats.push_back(
        "Transfers among " + NameRanks(inquiry.GlobalRanks(erratic)) +
        " are erratic: often far slower than their like, but not steadily so. No link is blamed.");
  }
  if (compared.empty() && !links.empty()) {
    inquiry.caveats.emplace_back("No communicator has a like to be compared with, so a slow link would not show.");
  }
  if (slow.empty()) return;

  const std::vector<int> ranks = LikeliestRanks(slow, sound);
  std::ranges::sort(slow, std::greater(), &ComparedLink::ratio);
  Finding finding{"slow_link", inquiry.GlobalRanks(ranks),
                  absl::StrCat("transfers ", ranks.size() == 1 ? "to and from " : "among ", inquiry.Name(ranks),
                               " take ", FormatExcess(slow.front().ratio), " longer than their like")};
  std::map<std::pair<int, int>, double> scales;  // By group and rank.
  for (const ComparedLink& link : slow) {
    if (finding.evidence.size() < 3) finding.evidence.push_back(DescribeLink(link, inquiry));
    for (const int rank : link.ranks) scales[{link.link->key.group, rank}] = 1 / link.ratio;
  }
  if (ranks.size() > 1) finding.evidence.emplace_back("which of these ranks has the slow link cannot be told");
  finding.fixed = [scales](uint32_t rank, const Task& task) {
    const auto found = task.communicates() ? scales.find({task.group, rank}) : scales.end();
    return task.Scaled(found == scales.end() ? 1 : found->second, 1);
  };
  inquiry.findings.push_back(std::move(finding));
}

}  // namespace ndtrace
