#pragma once

#include <optional>

namespace ndtrace {

// If `ndtrace-cli run` started this process, serves its command as proto/control.h describes and returns the exit code.
std::optional<int> RunIfPrivateDaemon(int argc, char** argv);

}  // namespace ndtrace
