#pragma once

#include "cli/client.h"

namespace ndtrace {

struct JobsOptions {
  ControlOptions control;  // Of its job, only the hosts count.
  bool all_hosts = false;
};

absl::Status RunJobs(const JobsOptions& options);

}  // namespace ndtrace
