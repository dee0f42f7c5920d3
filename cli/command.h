#pragma once

#include <functional>

#include "absl/status/statusor.h"

namespace CLI {
class App;
}

namespace ndtrace {

// What the chosen subcommand does; its callback sets this while the command line is parsed. The result is the exit
// code. An error is printed and gives exit code 1; wrong usage, which the parser finds, gives 2.
using Command = std::function<absl::StatusOr<int>()>;

}  // namespace ndtrace
