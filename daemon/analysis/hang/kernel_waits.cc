#include "daemon/analysis/hang/kernel_waits.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace ndtrace {

std::optional<pb::JobSnapshot> WithKernelWaitsMarked(const pb::JobSnapshot& snapshot, const CommunicationNames& names,
                                                     std::vector<std::string>& warnings) {
  std::map<std::string, int> stuck_in;
  bool has_cause = false;
  for (const pb::HostSnapshot& host : snapshot.hosts()) {
    for (const pb::ProcessSnapshot& process : host.processes()) {
      // A rank's helpers, such as data loaders, are always idle.
      const bool is_rank = !process.communicators().empty() && process.state() != pb::ProcessSnapshot::UNWATCHED;
      const auto count = [&](const pb::GpuSnapshot& gpu) {
        if (gpu.state() == pb::GpuSnapshot::STUCK) ++stuck_in[gpu.kernel()];
        has_cause |=
            is_rank && (process.state() != pb::ProcessSnapshot::RUNNING || gpu.state() == pb::GpuSnapshot::IDLE);
      };
      if (process.gpus().empty()) count(process.device());
      for (const auto& [ordinal, gpu] : process.gpus()) count(gpu);
    }
  }
  std::set<std::string> waits, shared;
  for (const auto& [kernel, ranks] : stuck_in) {
    const KernelKind kind = KindOfKernel(kernel, names);
    if (kind == KernelKind::kCommunication) {
      waits.insert(kernel);
    } else if (ranks > 1 && kind == KernelKind::kCompute && !kernel.empty() && !IsKnownToCompute(kernel)) {
      shared.insert(kernel);
    } else {
      has_cause = true;
    }
  }
  for (const std::string& kernel : shared) {
    const std::string fact = absl::StrCat(stuck_in[kernel], " ranks are in the kernel ", Demangle(kernel));
    warnings.push_back(has_cause ? fact + ", so it is inferred to be communication that waits for another rank."
                                 : fact + ". If it communicates, name it in NDTRACE_COMMUNICATION_KERNELS.");
    if (has_cause) waits.insert(kernel);
  }
  if (waits.empty()) return std::nullopt;
  const auto mark = [&](pb::GpuSnapshot& gpu) {
    if (gpu.state() == pb::GpuSnapshot::STUCK && waits.contains(gpu.kernel()))
      gpu.set_state(pb::GpuSnapshot::COMMUNICATING);
  };
  pb::JobSnapshot marked = snapshot;
  for (pb::HostSnapshot& host : *marked.mutable_hosts()) {
    for (pb::ProcessSnapshot& process : *host.mutable_processes()) {
      mark(*process.mutable_device());
      for (auto& [ordinal, gpu] : *process.mutable_gpus()) mark(gpu);
    }
  }
  return marked;
}

}  // namespace ndtrace
