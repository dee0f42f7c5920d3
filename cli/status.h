#pragma once

#include "cli/client.h"

namespace ndtrace {

absl::Status RunStatus(const ControlOptions& options);

}  // namespace ndtrace
