#pragma once

#include "daemon/node/jobs/queries.h"

namespace ndtrace {

struct PartFiles {
  struct File {
    pb::FileHead head;  // A digest may be replaced at any time, so its size is left to whoever opens it.
    std::filesystem::path path;
  };
  pb::PartHead head;
  std::vector<File> files;
  // For a rolling recording, this is a folder of hard links that is removed with the last pointer to it.
  std::shared_ptr<const std::filesystem::path> snapshot;
};

// Brings a recording's manifest and digests up to date, and lists the files to send.
absl::StatusOr<PartFiles> PrepareFetch(const JobTable& jobs, const Caller& caller, const pb::FetchRequest& request);

}  // namespace ndtrace
