#pragma once

#include "cli/fetch.h"

namespace ndtrace {

// Ends the recording, then fetches and reports it.
absl::Status RunStop(FetchOptions options);

}  // namespace ndtrace
