#pragma once

#include <atomic>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "daemon/output/tables/request.h"
#include "daemon/timeline/timeline.h"

namespace ndtrace {

// What the tables show of a capture. Until it is opened, they are empty. It does not change during a statement.
class TableSource {
 public:
  absl::Status Open(const TablesRequest& request);

  // Thread-safe.
  void Note(const std::string& text);
  // Those notes and the timeline's warnings, as printable text.
  std::vector<std::string> Notes() const;
  // Says which of the chosen ranks have no rows in the table of kernels.
  void NoteLackingKernels(const char* remedy);

  Timeline timeline;
  std::vector<size_t> chosen;      // In Timeline::ranks.
  std::vector<bool> has_kernels;   // By rank.
  std::string job;                 // Printable,
  std::vector<std::string> hosts;  // as are these, by part.
  std::string capture;             // An id of the clock that serves as job time.
  std::atomic<bool> kernels_were_read = false;

 private:
  absl::Status AddFetched(const std::string& folder);
  absl::Status Choose(const TablesRequest& request);

  mutable absl::Mutex mutex_;
  std::set<std::string> notes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ndtrace
