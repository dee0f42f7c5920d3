#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "agent/core/journal.h"
#include "agent/core/outbox.h"

namespace ndtrace {

// Moves what the job's threads wrote from the journal to the outbox. It calls neither CUPTI nor the driver, so the
// ledger keeps flowing when they are stuck. Thread-safe.
class Collector {
 public:
  explicit Collector(Outbox& outbox) : outbox_(outbox) {}

  void Collect();
  // Collects only if a ring is filling up: large batches compress better.
  void CollectIfUrgent();

 private:
  void CollectDefinitions();
  void CollectRanges();

  Outbox& outbox_;
  std::mutex mutex_;
  std::tuple<uint32_t, int, pb::NcclSource, std::string_view> nccl_;  // As last stated.
  absl::flat_hash_map<uint32_t, std::string> partial_names_;          // By thread.
};

}  // namespace ndtrace
