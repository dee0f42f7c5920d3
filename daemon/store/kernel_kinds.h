#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ndtrace {

// Ends the names of the kernels that stand for an imported phase's transfers.
inline constexpr char kTransferSuffix[] = " [transfer]";

enum class KernelKind : uint8_t { kCompute, kOptimizer, kCommunication };

// Kernels whose names hold one of these count as communication: those of NCCL, DeepEP, NVSHMEM and vLLM, and the
// comma-separated entries of NDTRACE_COMMUNICATION_KERNELS.
std::vector<std::string> CommunicationPatterns();

// The name may be mangled or not.
KernelKind KindOfKernel(std::string_view name, std::span<const std::string> communication_patterns);

}  // namespace ndtrace
