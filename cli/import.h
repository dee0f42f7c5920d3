#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace ndtrace {

struct ImportOptions {
  std::vector<std::string> inputs;
  std::string output;
  bool json = false;
};

absl::Status RunImport(const ImportOptions& options);

}  // namespace ndtrace
