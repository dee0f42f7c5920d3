#pragma once

// Sorts a file's activities or launches by time, in bounded memory. Each row goes into one of several lists, such as
// one for each rank. Once the lists hold enough, they are sorted and moved to an unnamed temporary file, and a stream
// merges those runs.

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "daemon/import/trace.h"

namespace ndtrace {

template <typename Row>
class SortedRows {
 public:
  explicit SortedRows(size_t rows_in_memory = size_t{1} << 17);

  absl::Status Add(size_t list, const Row& row);
  bool Has(size_t list) const;
  // No row may be added afterwards. The stream may outlive this object.
  RowStream<Row> Stream(size_t list);
  // After Stream: the correlation ids of the activities that were left out because their times contradict their stream.
  const std::vector<uint32_t>& WildActivities(size_t list) const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

// Gives the rank one of the lists, and counts its wild activities as lost. Returns their correlation ids.
absl::flat_hash_set<uint32_t> StreamActivities(SortedRows<Activity>& activities, size_t list, RankTrace& rank,
                                               CountedNotes& notes);

}  // namespace ndtrace
