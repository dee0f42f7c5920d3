#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "proto/records.pb.h"

namespace ndtrace {

// What a process has defined so far, within the bounds of base/limits.h.
class Definitions {
 public:
  // Takes in the definitions of `meta`, and fails if they break a bound or leave a gap among the names.
  absl::Status Merge(const pb::Meta& meta);

  // Writes all of them into `meta`.
  void CopyTo(pb::Meta& meta) const;

  const pb::Process& process() const { return process_; }
  const std::vector<std::string>& names() const { return names_; }
  // Empty for an id that was never defined.
  const std::string& name(uint32_t id) const { return names_[id < names_.size() ? id : 0]; }
  const std::map<uint32_t, pb::Communicator>& communicators() const { return communicators_; }
  const std::map<uint32_t, pb::Device>& devices() const { return devices_; }
  // The latest kMaxThreads.
  const std::map<uint32_t, std::string>& threads() const { return threads_; }
  // An upper estimate of what they take up.
  size_t bytes() const;

 private:
  absl::Status MergeNames(const pb::Meta& meta);
  void NameThread(const pb::Thread& thread);

  pb::Process process_;
  size_t process_bytes_ = 0;
  std::vector<std::string> names_ = {""};
  size_t name_bytes_ = 0;
  size_t members_ = 0;
  std::map<uint32_t, pb::Communicator> communicators_;
  std::map<uint32_t, pb::Device> devices_;
  std::map<uint32_t, std::string> threads_;
  std::array<std::deque<uint32_t>, 2> thread_order_;  // Oldest first. The second has the autograd threads.
};

}  // namespace ndtrace
