#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>

namespace ndtrace {

// Ends the names of the kernels that stand for an imported phase's transfers.
inline constexpr char kTransferSuffix[] = " [transfer]";

enum class KernelKind : uint8_t { kCompute, kOptimizer, kCommunication };

// What is known of one job's communication kernels, beyond the names that libraries give theirs.
struct CommunicationNames {
  std::set<std::string> patterns;                    // A kernel whose name holds one of these communicates.
  std::map<std::string, bool, std::less<>> decided;  // Whether it does, by its whole name. This overrules all else.

  // Has the comma-separated entries of NDTRACE_COMMUNICATION_KERNELS as its patterns.
  static CommunicationNames FromEnvironment();
};

// The name may be mangled or not.
KernelKind KindOfKernel(std::string_view name, const CommunicationNames& names);

// Whether the kernel is from a library that only computes, such as ATen, cuBLAS or cuDNN, or is a matrix product.
bool IsKnownToCompute(std::string_view name);

}  // namespace ndtrace
