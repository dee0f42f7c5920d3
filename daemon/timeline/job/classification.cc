#include "daemon/timeline/job/classification.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"

namespace ndtrace {
namespace {

// A kernel with a smaller share of every rank's time can neither hide a straggler nor make one up.
constexpr double kNotableKernelShare = 0.01;

// How the ranks' digests count one kernel.
struct KernelCounting {
  std::array<std::vector<int>, 2> ranks;  // By whether they count it as communication,
  std::array<int, 2> fixed = {};          // and how many of those have no segments.
  double largest_share = 0;
};

std::map<std::string_view, KernelCounting> CountingByName(const RecordedJob& job) {
  absl::flat_hash_map<std::string_view, KernelCounting, std::hash<std::string_view>> by_name;
  for (const Rank& rank : job.ranks) {
    for (const pb::KernelTotal& total : rank.head().kernel_totals()) {
      KernelCounting& counting = by_name[rank.name(total.name())];
      counting.ranks[total.communication()].push_back(rank.index);
      counting.fixed[total.communication()] += rank.files.segments.empty();
      counting.largest_share = std::max(counting.largest_share, Share(total.total_ns(), rank.span_ns()));
    }
  }
  return {std::make_move_iterator(by_name.begin()), std::make_move_iterator(by_name.end())};
}

std::string NameKernels(const std::vector<std::string>& names) {
  constexpr size_t kLongestName = 100, kMostNames = 3;
  std::vector<std::string> shown;
  for (const std::string& name : names) {
    const std::string whole = Demangle(name);
    shown.push_back(whole.size() > kLongestName ? whole.substr(0, kLongestName) + "..." : whole);
  }
  return (names.size() == 1 ? "kernel " : "kernels ") + ListSome(shown, kMostNames);
}

absl::Status DigestAgain(RecordedJob& job, const std::vector<int>& indices) {
  return ParallelFor(indices.size(), [&](size_t i) -> absl::Status {
    Rank& rank = job.ranks[indices[i]];
    NDT_ASSIGN_OR_RETURN(std::vector<LazyDigest> digests, DigestInMemory(rank.files, job.communication_names));
    for (LazyDigest& digest : digests) {
      if (digest.head.device() == rank.head().device()) rank.digest = std::move(digest);
    }
    return absl::OkStatus();
  });
}

}  // namespace

absl::StatusOr<WithWarnings<RecordedJob>> ClassifyKernelsAlike(RecordedJob job, std::span<const std::string> inferred) {
  CommunicationNames& names = job.communication_names;
  const auto agrees = [&](const Rank& rank) {
    return rank.head().method() == kDigestMethod &&
           std::ranges::equal(rank.head().communication_patterns(), names.patterns);
  };
  if (inferred.empty() && std::ranges::all_of(job.ranks, agrees)) return WithWarnings<RecordedJob>{std::move(job)};

  std::set<int> stale, unlike;
  std::vector<std::string> disputed;
  for (const auto& [name, counting] : CountingByName(job)) {
    const bool is_inferred = std::ranges::find(inferred, name) != inferred.end();
    const bool right = is_inferred || KindOfKernel(name, names) == KernelKind::kCommunication;
    const bool taken = counting.fixed[!right] > counting.fixed[right] ? !right : right;
    if (is_inferred || taken != right) names.decided[std::string(name)] = taken;
    if (is_inferred && taken) job.inferred_kernels.emplace_back(name);
    const bool notable = counting.largest_share >= kNotableKernelShare;
    if (notable && right && !taken) job.miscounted_kernels.emplace_back(name);
    if (notable && counting.fixed[!taken] > 0) disputed.emplace_back(name);
    for (const int index : counting.ranks[!taken]) {
      if (!job.ranks[index].files.segments.empty()) {
        stale.insert(index);
      } else if (notable) {
        unlike.insert(index);
      }
    }
  }
  NDT_RETURN_IF_ERROR(DigestAgain(job, {stale.begin(), stale.end()}));

  std::vector<std::string> warnings;
  constexpr char kRemedy[] =
      " Fetch all ranks' records with `ndtrace-cli stop --ranks all`, or record again with the same "
      "NDTRACE_COMMUNICATION_KERNELS for every daemon.";
  if (!job.inferred_kernels.empty()) {
    warnings.push_back(absl::StrCat("Inferred to be communication: the ", NameKernels(job.inferred_kernels),
                                    ", whose calls start apart on the ranks and end together."));
  }
  if (!job.miscounted_kernels.empty()) {
    warnings.push_back(absl::StrCat("Digests without segments count the communication ",
                                    NameKernels(job.miscounted_kernels),
                                    " as compute, so waiting for a slow rank looks like work.", kRemedy));
  }
  std::vector<GlobalRank> numbers;
  for (const int index : unlike) {
    job.ranks[index].classified_alike = false;
    numbers.push_back(job.ranks[index].rank);
  }
  if (!numbers.empty()) {
    warnings.push_back(absl::StrCat("The digests of ", NameRanks(numbers), " differ from the others on whether the ",
                                    NameKernels(disputed), " is communication, so they are not compared.", kRemedy));
  }
  return WithWarnings<RecordedJob>{std::move(job), std::move(warnings)};
}

}  // namespace ndtrace
