#include "daemon/timeline/job/job.h"

namespace ndtrace {

uint64_t Account::lost() const {
  uint64_t sum = 0;
  for (const auto& [cause, count] : losses) sum += count;
  return sum;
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
