#pragma once

#include <span>
#include <string>
#include <string_view>

#include "daemon/digest/digest.h"

namespace ndtrace {

// Ends the names of the kernels that stand for an imported phase's transfers.
inline constexpr char kTransferSuffix[] = " [transfer]";

// From a kernel's name, mangled or not.
Span::Kind KindOfKernel(std::string_view name, std::span<const std::string> communication_patterns);

}  // namespace ndtrace
