#pragma once

// A large recording's roster is passed around in pieces of a fixed size. A host's piece has the entries that lie 0 to
// 25 places after its own, in steps of 1, of 26 and of 676. Three rounds of asking the hosts that are known so far then
// give every entry, from whichever host they begin, and each entry is kept on hosts all over the job.

#include <cstdint>

#include "proto/capture.pb.h"

namespace ndtrace {

// How many hosts the whole list has.
inline uint32_t RosterSize(const pb::Roster& roster) {
  return roster.size() != 0 ? roster.size() : roster.entries_size();
}

// What the host at `place` keeps of a whole list: a piece, if the list has its `size` set, and else all of it.
pb::Roster RosterFor(const pb::Roster& roster, uint32_t place, bool whole = false);

// Adds what one host keeps to a whole list, which may be empty. An entry that is still unknown has no address.
void AddToRoster(const pb::Roster& kept, pb::Roster& roster);

}  // namespace ndtrace
