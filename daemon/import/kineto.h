#pragma once

// Reads the events of a trace that torch.profiler wrote, in any order.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "daemon/digest/digest.h"
#include "daemon/import/json.h"
#include "daemon/import/kineto_calls.h"
#include "daemon/import/trace.h"

namespace ndtrace {

class KinetoReader {
 public:
  void TakeMember(const JsonObject& member);
  // Takes an "X" event, and says whether it is in one of Kineto's categories.
  bool TakeSpan(const JsonObject& event);
  void NameThread(JsonText thread, std::string_view label);

  bool recognised() const { return recognised_; }
  absl::StatusOr<Trace> Finish(std::string_view file_name);

 private:
  void TakeDistributedInfo(const JsonObject& info);
  void TakeActivity(const JsonObject& event, pb::ActivityKind kind);
  void TakeRuntimeCall(const JsonObject& event);
  void TakeOperator(const JsonObject& event);
  void TakeAnnotation(const JsonObject& event);
  std::optional<HostEvent> ReadHostEvent(const JsonObject& event);

  absl::Status Identify(std::string_view file_name);
  void NameThreads();
  void DropUntimedActivities();
  absl::Status AddBaseTime();

  Trace trace_;
  RankTrace rank_;
  KinetoCalls calls_;
  JsonObject args_;
  const std::vector<std::string> communication_patterns_ = CommunicationPatterns();
  std::vector<bool> communicates_;  // By name.
  std::map<uint32_t, std::string> thread_names_;
  absl::flat_hash_set<uint32_t> backward_threads_;
  absl::flat_hash_set<uint32_t> main_threads_;
  std::optional<int64_t> stated_rank_;
  std::optional<int64_t> stated_world_size_;
  int64_t base_ns_ = 0;
  bool recognised_ = false;
};

}  // namespace ndtrace
