#pragma once

// Finds the operations of a Kineto trace's communication kernels.
//
// PyTorch describes a call in a record_param_comms event, and copies that description to the kernel of a collective.
// Old versions have only an annotation such as "nccl:all_reduce". A collective's launch lies within its event.
// Batched calls return at once, and their kernel is launched later on the same thread, within "nccl:coalesced" if there
// is one.

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/import/json/json.h"
#include "daemon/import/trace.h"

namespace ndtrace {

template <typename T>
void MoveToEnd(std::vector<T>& from, std::vector<T>& to) {
  if (to.empty()) return to.swap(from);
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
  from = {};
}

struct HostEvent {
  int64_t begin_ns = 0;
  int64_t end_ns = 0;
  uint32_t thread = 0;
};

class KinetoCalls {
 public:
  void AddProcessGroup(const JsonObject& config);  // An entry of distributedInfo.pg_config.
  void AddParamComms(const HostEvent& event, const JsonObject& args);
  // `function` is what follows "nccl:".
  void AddAnnotation(const HostEvent& event, std::string_view function, const JsonObject& args);
  void AddBarrier(const HostEvent& event) { barriers_.push_back(event); }
  void AddKernel(const Activity& kernel, std::string_view name, const JsonObject& args);
  // Takes in those of another process of the same rank. Kineto gives each GPU a pid of its own.
  void Absorb(KinetoCalls other);

  // The one rank that is in all the process groups, at the places that its collectives state.
  std::optional<int> RankByGroups() const;
  // The size of the default process group, or 0.
  int64_t WorldSize() const;

  // Fills the calls and communicators of a rank whose launches are sorted by correlation. The calls of `untimed`
  // kernels keep their places in the numbering.
  void Finish(RankTrace& rank, std::span<const Activity> untimed, CountedNotes& notes);

 private:
  struct Group {
    std::string key;
    std::string description;
    int64_t size = 0;
    std::vector<GlobalRank> members;
    int64_t own_rank = -1;
  };
  struct Call : CommunicationCall {
    HostEvent event;
    int group = -1;
  };
  struct Kernel {
    Activity activity;
    pb::Function function;     // By its name; FUNCTION_SEND for SendRecv.
    std::optional<Call> call;  // From its own arguments.
    bool joined = false;
  };

  Group& GroupNamed(std::string_view key);
  std::optional<Call> ParseCall(const JsonObject& args);
  void MarkBarriers(std::vector<Call>& calls);
  void JoinKernels(std::vector<Call>& calls, const std::vector<Launch>& launches);
  void JoinThread(std::span<Call> calls, std::span<const std::pair<Launch, Kernel*>> launched) const;
  std::vector<uint32_t> AddCommunicators(RankTrace& rank);

  absl::flat_hash_map<std::string, int> group_indexes_;
  std::vector<Group> groups_;
  std::vector<Call> described_;
  std::vector<Call> annotated_;
  std::vector<HostEvent> batches_;
  std::vector<HostEvent> barriers_;
  std::vector<Kernel> kernels_;
};

}  // namespace ndtrace
