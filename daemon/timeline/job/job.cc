#include "daemon/timeline/job/job.h"

#include <algorithm>

namespace ndtrace {
namespace {

// A loss is negligible if it is at most this share of a rank's activities,
constexpr double kNegligibleShareOfActivities = 0.01;
// and at most this share of its time even if each was of its longest kind of compute kernel. That is half of what
// makes a GPU slow.
constexpr double kNegligibleShareOfTime = 0.03;

}  // namespace

uint64_t Account::lost() const {
  uint64_t sum = 0;
  for (const auto& [cause, count] : losses) sum += count;
  return sum;
}

bool Rank::comparable() const {
  const Account& account = accounts[pb::RECORD_ACTIVITY];
  const auto lost = static_cast<double>(account.lost());
  if (lost == 0 || !classified_alike) return classified_alike;
  double longest_ns = 0;
  for (const pb::KernelTotal& total : head().kernel_totals()) {
    if (!total.communication()) longest_ns = std::max(longest_ns, Share(total.total_ns(), total.count()));
  }
  return lost <= kNegligibleShareOfActivities * account.stored &&
         lost * longest_ns <= kNegligibleShareOfTime * span_ns();
}

const std::string& Rank::name(uint32_t id) const {
  static const std::string& none = *new std::string();
  return id < head().meta().names_size() ? head().meta().names(id) : none;
}

std::string_view Rank::setting(std::string_view variable) const {
  for (const pb::Setting& each : process().settings()) {
    if (each.name() == variable) return each.value();
  }
  return "";
}

std::vector<GlobalRank> RecordedJob::MissingRanks(int size) const {
  std::vector<GlobalRank> missing;
  auto next = ranks.begin();
  for (int rank = 0; rank < size; ++rank) {
    while (next != ranks.end() && next->rank < rank) ++next;
    if (next == ranks.end() || next->rank != rank) missing.push_back(GlobalRank{rank});
  }
  return missing;
}

}  // namespace ndtrace
