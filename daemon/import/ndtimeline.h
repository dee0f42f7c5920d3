#pragma once

// Reads ndtimeline's Chrome JSON: the phase spans of a whole job, in any order.
//
// `pid` is the dp rank and `tid` is 5 x the global rank + a lane. Threads are named "PP rank 1, TP rank 0, compute".
// A span's arguments are its step, model_chunk, and seq_id, which counts the spans of one name in a step.

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/import/json.h"
#include "daemon/import/trace.h"

namespace ndtrace {

struct PhaseSpan {
  int64_t start_ns;
  int64_t duration_ns;
  int64_t step;
  int64_t chunk;
  int64_t number;
  uint32_t name;
  uint32_t lane;
};

struct PhaseWorker {
  int64_t pp = -1;
  int64_t dp = -1;
  int64_t tp = -1;
  std::vector<PhaseSpan> spans;
};

class NdtimelineReader {
 public:
  // Takes an "X" event, and passes over one that is not ndtimeline's.
  absl::Status TakeSpan(const JsonObject& event);
  void NameThread(JsonText thread, std::string_view label);

  bool recognised() const { return recognised_; }
  absl::StatusOr<Trace> Finish();

 private:
  Trace trace_;
  JsonObject args_;
  NameTable names_;
  std::map<int, PhaseWorker> workers_;  // By global rank.
  uint64_t other_spans_ = 0;
  bool recognised_ = false;
};

}  // namespace ndtrace
