#include "proto/roster.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "base/host_list.h"

namespace ndtrace {
namespace {

constexpr uint32_t kRosterBase = 26;
static_assert(size_t{kRosterBase} * kRosterBase * kRosterBase >= kMaxHosts);

}  // namespace

pb::Roster RosterFor(const pb::Roster& roster, uint32_t place, bool whole) {
  pb::Roster kept;
  kept.set_joined(roster.joined());
  if (whole || roster.size() == 0 || roster.size() != roster.entries_size()) {
    *kept.mutable_entries() = roster.entries();
    return kept;
  }
  std::set<uint32_t> places;
  for (const uint32_t step : {1U, kRosterBase, kRosterBase * kRosterBase}) {
    for (uint32_t count = 0; count < kRosterBase; ++count) places.insert((place + count * step) % roster.size());
  }
  kept.set_size(roster.size());
  for (const uint32_t each : places) (*kept.add_piece() = roster.entries(each)).set_place(each);
  return kept;
}

void AddToRoster(const pb::Roster& kept, pb::Roster& roster) {
  if (kept.size() == 0) {
    if (roster.entries().empty() || (roster.size() != 0 && roster.size() == kept.entries_size())) roster = kept;
    return;
  }
  if (roster.entries().empty()) {
    roster.set_joined(kept.joined());
    roster.set_size(std::min<uint32_t>(kept.size(), kMaxHosts + 1));
    for (uint32_t place = 0; place < roster.size(); ++place) roster.add_entries()->set_host(absl::StrCat("#", place));
  }
  for (const pb::Roster::Entry& entry : kept.piece()) {
    if (entry.place() < roster.entries_size() && roster.entries(entry.place()).address().empty())
      *roster.mutable_entries(entry.place()) = entry;
  }
}

}  // namespace ndtrace
