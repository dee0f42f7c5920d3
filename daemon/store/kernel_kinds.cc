#include "daemon/store/kernel_kinds.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

namespace ndtrace {

std::vector<std::string> CommunicationPatterns() {
  std::vector<std::string> patterns = {"ncclKernel", "ncclDevKernel", "ncclSymDevKernel",   "ncclSymkDevKernel",
                                       "deep_ep",    "nvshmem",       "cross_device_reduce"};
  if (const char* extra = std::getenv("NDTRACE_COMMUNICATION_KERNELS")) {
    for (const absl::string_view entry : absl::StrSplit(extra, ',', absl::SkipWhitespace())) {
      patterns.emplace_back(absl::StripAsciiWhitespace(entry));
    }
  }
  return patterns;
}

KernelKind KindOfKernel(std::string_view name, std::span<const std::string> communication_patterns) {
  const std::string lower = absl::AsciiStrToLower(std::string(name));
  const auto holds = [&](std::string_view text) { return name.find(text) != std::string_view::npos; };
  const auto holds_in_any_case = [&](std::string_view text) { return lower.find(text) != std::string::npos; };
  if (std::ranges::any_of(communication_patterns, holds) || name.ends_with(kTransferSuffix))
    return KernelKind::kCommunication;

  constexpr std::string_view kOptimizers[] = {"optimizer", "sgd", "adagrad", "rmsprop", "adafactor", "lamb_", "lion_"};
  if (std::ranges::any_of(kOptimizers, holds_in_any_case)) return KernelKind::kOptimizer;
  if (holds_in_any_case("adam") && !holds_in_any_case("hadamard")) return KernelKind::kOptimizer;
  // PyTorch's and Apex's optimizers update lists of tensors with these. FSDP copies parameters with them too.
  return holds("multi_tensor_apply") && !holds_in_any_case("copy") ? KernelKind::kOptimizer : KernelKind::kCompute;
}

}  // namespace ndtrace
