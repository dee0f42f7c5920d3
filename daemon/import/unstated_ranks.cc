#include "daemon/import/unstated_ranks.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "daemon/import/trace.h"

namespace ndtrace {
namespace {

constexpr char kDigits[] = "0123456789";

// The last comes first. -1 stands for one that is too long to be a rank.
std::vector<int> NumbersInPath(const std::string& path) {
  std::vector<int> numbers;
  for (size_t end = 0, at = 0; (at = path.find_first_of(kDigits, end)) != path.npos;) {
    end = std::min(path.find_first_not_of(kDigits, at), path.size());
    if (!absl::SimpleAtoi(path.substr(at, end - at), &numbers.emplace_back())) numbers.back() = -1;
  }
  std::ranges::reverse(numbers);
  return numbers;
}

bool Fits(std::span<const UnstatedRank> files, const std::vector<int>& ranks) {
  for (size_t i = 0; i < files.size(); ++i) {
    if (!std::ranges::binary_search(files[i].possible, ranks[i])) return false;
  }
  return std::set(ranks.begin(), ranks.end()).size() == ranks.size();
}

// Empty if no number fits, or two that differ do.
std::vector<int> RanksInPaths(std::span<const UnstatedRank> files) {
  std::vector<int> ranks;
  for (const UnstatedRank& each : files)
    ranks.push_back(std::clamp<int64_t>(RankInName(each.file.filename().string()).value_or(-1), -1, INT32_MAX));
  if (Fits(files, ranks)) return ranks;
  std::vector<std::vector<int>> numbers;
  for (const UnstatedRank& each : files) numbers.push_back(NumbersInPath(each.file.string()));
  std::vector<int> found;
  // With one file, any number in the folders' names might fit.
  for (size_t place = 0; place < (files.size() == 1 ? 1 : numbers[0].size()); ++place) {
    for (size_t i = 0; i < files.size(); ++i) ranks[i] = place < numbers[i].size() ? numbers[i][place] : -1;
    if (!Fits(files, ranks)) continue;
    if (!found.empty() && found != ranks) return {};
    found = ranks;
  }
  return found;
}

}  // namespace

bool NaturallyBefore(std::string_view a, std::string_view b) {
  const auto take = [](std::string_view& text) {
    const size_t digits = std::min(text.find_first_not_of(kDigits), text.size());
    std::string_view token = text.substr(0, std::max<size_t>(digits, 1));
    text.remove_prefix(token.size());
    while (digits > 0 && token.size() > 1 && token[0] == '0') token.remove_prefix(1);
    return std::tuple(digits == 0, token.size(), token);
  };
  while (!a.empty() && !b.empty()) {
    const auto left = take(a), right = take(b);
    if (left != right) return left < right;
  }
  return a.empty() && !b.empty();
}

absl::Status ChooseRanks(std::span<UnstatedRank> files) {
  if (const std::vector<int> ranks = RanksInPaths(files); !ranks.empty()) {
    for (size_t i = 0; i < files.size(); ++i) files[i].rank = ranks[i];
    return absl::OkStatus();
  }
  std::vector<UnstatedRank*> order;
  for (UnstatedRank& each : files) order.push_back(&each);
  std::stable_sort(order.begin(), order.end(), [](const UnstatedRank* a, const UnstatedRank* b) {
    if (a->possible.size() != b->possible.size()) return a->possible.size() < b->possible.size();
    return NaturallyBefore(a->file.string(), b->file.string());
  });
  std::set<int> taken, certain;
  for (UnstatedRank* each : order) {
    const auto free = std::ranges::find_if(each->possible, [&](int rank) { return !taken.contains(rank); });
    if (free == each->possible.end()) {
      return absl::FailedPreconditionError(
          absl::StrCat("no rank is left for ", each->file.string(),
                       "; import one dump for each rank, all of one job and one moment"));
    }
    taken.insert(each->rank = *free);
    each->arbitrary =
        std::ranges::any_of(each->possible, [&](int rank) { return rank != *free && !certain.contains(rank); });
    if (!each->arbitrary) certain.insert(*free);
  }
  return absl::OkStatus();
}

}  // namespace ndtrace
