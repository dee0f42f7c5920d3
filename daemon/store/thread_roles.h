#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace ndtrace {

// Which of a process's threads are autograd's, however many it makes. The kernel gives an id out again after some
// thousand threads, so an id's role may change.
class ThreadRoles {
 public:
  // Call it in order of time. An id's first role holds from the beginning.
  void Set(uint32_t thread, int64_t from_ns, bool autograd) {
    const auto [changes, is_new] = changes_.try_emplace(thread);
    if (autograd != (changes->second.size() % 2 == 1)) changes->second.push_back(is_new ? INT64_MIN : from_ns);
  }

  bool Knows(uint32_t thread) const { return changes_.contains(thread); }

  bool IsAutograd(uint32_t thread, int64_t time_ns) const {
    const auto found = changes_.find(thread);
    if (found == changes_.end()) return false;
    return (std::ranges::upper_bound(found->second, time_ns) - found->second.begin()) % 2 == 1;
  }

 private:
  absl::flat_hash_map<uint32_t, std::vector<int64_t>>
      changes_;  // When an id became autograd's, ceased to be, and so on.
};

}  // namespace ndtrace
