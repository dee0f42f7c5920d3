#include "daemon/store/definitions.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "proto/records.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxProcessBytes = size_t{128} << 10;
constexpr size_t kMaxLabelBytes = 256;
constexpr size_t kMaxStatedMembers = size_t{1} << 21;

bool IsRank(int rank) { return rank >= 0 && rank < kMaxRanks; }

absl::Status RankOutOfRange() {
  return absl::InvalidArgumentError(
      absl::StrCat("a rank or a size is negative or past the limit of ", kMaxRanks, " ranks"));
}

}  // namespace

absl::Status Definitions::Merge(const pb::Meta& meta) {
  if (meta.has_process()) {
    const pb::Process& process = meta.process();
    if (!IsRank(process.rank()) || (process.has_world_size() && !IsRank(std::max(process.world_size(), 0) - 1))) {
      return RankOutOfRange();
    }
    if (process.ByteSizeLong() > kMaxProcessBytes) {
      return absl::InvalidArgumentError("a process's description is larger than 128 KiB");
    }
    pb::Process(process).Swap(&process_);  // Assignment would keep the memory of a larger one.
    process_bytes_ = process.ByteSizeLong();
    if (process.nccl().problem().size() > kMaxLabelBytes)
      process_.mutable_nccl()->mutable_problem()->resize(kMaxLabelBytes);
  }
  for (const pb::Communicator& communicator : meta.communicators()) {
    if (!IsRank(communicator.rank()) || communicator.size() < 0 || communicator.size() > kMaxRanks ||
        !std::all_of(communicator.members().begin(), communicator.members().end(), IsRank)) {
      return RankOutOfRange();
    }
    if (communicators_.contains(communicator.id())) continue;
    members_ += communicator.members_size();
    if (communicators_.size() == kMaxCommunicators || members_ > kMaxStatedMembers) {
      return absl::InvalidArgumentError(absl::StrCat("a process has more than ", kMaxCommunicators, " communicators"));
    }
    if (communicator.ByteSizeLong() > 2 * kMaxLabelBytes + sizeof(int32_t) * communicator.members_size()) {
      return absl::InvalidArgumentError("a communicator's description is too large");
    }
    communicators_[communicator.id()] = communicator;
  }
  for (const pb::Device& device : meta.devices()) {
    if (device.ordinal() >= kMaxDevices || device.ByteSizeLong() > 2 * kMaxLabelBytes) {
      return absl::InvalidArgumentError("a device's description is out of range");
    }
    devices_[device.ordinal()] = device;
  }
  for (const pb::Thread& thread : meta.threads()) {
    NameThread(thread);
  }
  return MergeNames(meta);
}

// Some jobs make a thread for each step or group call. The oldest of the larger class then makes way, so that such
// threads never displace the one autograd thread.
void Definitions::NameThread(const pb::Thread& thread) {
  if (!threads_.insert_or_assign(thread.id(), thread.name().substr(0, kMaxLabelBytes)).second) return;
  thread_order_[IsAutogradThread(thread.name())].push_back(thread.id());
  if (threads_.size() <= kMaxThreads) return;
  std::deque<uint32_t>& larger = thread_order_[thread_order_[1].size() > thread_order_[0].size()];
  threads_.erase(larger.front());
  larger.pop_front();
}

absl::Status Definitions::MergeNames(const pb::Meta& meta) {
  if (meta.names().empty()) return absl::OkStatus();
  if (meta.first_name() > names_.size()) return absl::InvalidArgumentError("names are missing before these");
  for (size_t i = names_.size() - meta.first_name(); i < meta.names_size(); ++i) {
    const std::string& name = meta.names(i);
    if (name.size() > kMaxNameBytes || name_bytes_ + name.size() > kMaxNameTableBytes || names_.size() == kMaxNames) {
      return absl::InvalidArgumentError("a name is longer than 16 KiB, or a process has too many");
    }
    name_bytes_ += name.size();
    names_.push_back(name);
  }
  return absl::OkStatus();
}

size_t Definitions::bytes() const {
  constexpr size_t kAllocationBytes = 24, kSettingBytes = 192, kEntryBytes = 192;
  return name_bytes_ + kAllocationBytes * names_.size() + sizeof(std::string) * names_.capacity() +
         sizeof(int32_t) * members_ + process_bytes_ + kSettingBytes * process_.settings_size() +
         (kEntryBytes + 2 * kMaxLabelBytes) * (communicators_.size() + devices_.size()) +
         (kEntryBytes + kMaxLabelBytes) * threads_.size();
}

void Definitions::CopyTo(pb::Meta& meta) const {
  *meta.mutable_process() = process_;
  meta.set_first_name(0);
  meta.mutable_names()->Assign(names_.begin(), names_.end());
  for (const auto& [id, communicator] : communicators_) *meta.add_communicators() = communicator;
  for (const auto& [ordinal, device] : devices_) *meta.add_devices() = device;
  for (const auto& [id, name] : threads_) {
    pb::Thread& thread = *meta.add_threads();
    thread.set_id(id);
    thread.set_name(name);
  }
}

}  // namespace ndtrace
