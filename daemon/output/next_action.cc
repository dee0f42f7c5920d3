#include "daemon/output/next_action.h"

#include <map>

namespace ndtrace {
namespace {

using Advice = std::map<std::string_view, const char*>;

const char* AdviceOr(const Advice& advice, std::string_view name, const char* general) {
  const auto found = advice.find(name);
  return found != advice.end() ? found->second : general;
}

constexpr char kAfterXid[] =
    "Look the Xid up in NVIDIA's catalogue, and in dmesg on that host. Unless it is the program's fault, as 13, 31 and "
    "43 mostly are, drain the node and reset the GPU.";

const char* ActionForCause(const Finding& finding, const char* general) {
  const bool in_counters = !finding.evidence.empty() && (finding.evidence.back().name.starts_with("other_processes") ||
                                                         finding.evidence.back().name == "shared_steps");
  const Advice by_cause = {
      {"shared_gpu", in_counters ? "Find the other process with nvidia-smi on that host, and end or move it."
                                 : "Give all ranks the same CUDA_MPS_ACTIVE_THREAD_PERCENTAGE."},
      {"other_gpu_model", "Run the job on GPUs of one model, or give this one less work."},
      {"throttling",
       "Have the GPU's cooling, power supply and power limit checked (nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER), "
       "and drain the node until then."},
      {"low_clocks",
       "Look for clocks that were locked or set on this GPU, with nvidia-smi -q -d CLOCK, and reset them."},
      {"xid", kAfterXid},
      {"memory_errors", "Drain the node, and test the GPU's memory with dcgmi diag."},
      {"pcie_link", "Look at the link with lspci -vv, and have the card or its riser reseated."},
      {"nvlink_errors", "Look at the links with nvidia-smi nvlink -e, and drain the node if the errors go on."},
      {"port_flapping",
       "Have that port's cable, transceiver and switch port checked, and avoid it with NCCL_IB_HCA or drain the node."},
      {"port_errors", "Have that port's cable and transceiver cleaned or replaced."},
      {"slow_port", "Have that port's cable and switch port checked, since its link came up at a lower rate."},
      {"cpu_contention",
       "See with top what else runs on its cores, and give it cores of its own or start fewer loader workers and "
       "threads."},
      {"cpu_throttling", "Raise the CPU limit of its container or cgroup, or start fewer loader workers and threads."},
      {"page_faults",
       "Look for a host that is short of memory or swaps, and for data that is mapped from a slow disk."},
      {"remote_numa_node", "Bind the rank to its GPU's NUMA node, with numactl or the launcher's CPU binding."},
      {"data_loading",
       "Give its loader more workers or more prefetching, and look at the storage and the samples that this rank "
       "reads."},
      {"garbage_collection",
       "Call gc.freeze() after set-up, or turn automatic collection off and call gc.collect() in the same step on all "
       "ranks."},
      {"expert_routing",
       "Look at the router's balance: its auxiliary loss, its capacity factor, and where the busiest experts are "
       "placed."},
      {"data_dependent_kernels", "Look at how embedding tables or packed sequences are shared out among the ranks."},
      {"timing_events", "Unset TORCH_NCCL_ENABLE_TIMING or CUDA_DEVICE_MAX_CONNECTIONS."}};
  return AdviceOr(by_cause, finding.cause, general);
}

}  // namespace

std::string NextAction(const Finding& finding) {
  const Advice for_no_rank = {
      {"slow_host",
       "Look for what each process does now and then, such as garbage collection, and make all ranks do it in the same "
       "step."},
      {"slow_gpu",
       "Look for power or thermal throttling on all these GPUs, or for samples whose cost differs at the same size."},
      {"data_imbalance",
       "Pack sequences or group them by length, so that all ranks get batches of one cost and of few shapes."}};
  const Advice by_kind = {
      {"slow_host", finding.steps.empty()
                        ? "Look at its CPU: data loading, logging or a busy core."
                        : "Look at what its process does in those steps: data loading, garbage collection or logging."},
      {"slow_gpu",
       "Look at its GPU's clocks, temperature and other processes with nvidia-smi, and replace the node if it stays "
       "slow."},
      {"data_imbalance", "Look at how samples are shared out among the ranks."},
      {"stage_imbalance", "Move layers from this stage to the others."},
      {"slow_link",
       finding.ranks.global.size() > 1
           ? "Test these ranks' links in pairs with nccl-tests, since the capture does not show which is slow."
           : "Look at its NIC, cable and switch port, and test it with nccl-tests."},
      {"lost_overlap",
       "Look for timing events under CUDA_DEVICE_MAX_CONNECTIONS=1, or an early wait() on a collective."}};
  const char* general = AdviceOr(by_kind, finding.kind, "Look at these ranks in the exported timeline.");
  if (finding.ranks.global.empty()) general = AdviceOr(for_no_rank, finding.kind, general);
  if (!finding.stack.empty()) general = "Look at what the code in this stack does, and take it out of the step's way.";
  return ActionForCause(finding, general);
}

std::string NextAction(const Hang& hang, const HangFinding& finding) {
  if (hang.of_dumps && finding.cause == "never_entered")
    return "Read that rank's output, and the code that comes after its last operation.";
  if (std::ranges::any_of(finding.roots, [](const HangRoot& root) { return root.xid.has_value(); })) return kAfterXid;
  if (finding.cause == "never_entered" && !finding.roots.empty() && finding.roots[0].ThreadInLoader() != nullptr)
    return "That rank waits for its data loader. Look at the storage and the samples that it reads.";
  constexpr char kDiverged[] =
      "Look for a branch in which ranks make different calls, such as on a loss, a batch's size or the rank.";
  constexpr char kEnded[] = "Read the end of that rank's output, and look in dmesg on its host for the OOM killer.";
  const Advice by_cause = {
      {"stopped", "See what stopped or froze the process, and continue it with kill -CONT or restart the job."},
      {"dead", kEnded},
      {"exited",
       "Read the end of that rank's output. If it ended without an error, it had fewer batches than its peers."},
      {"stuck_kernel", "Look at that kernel with cuda-gdb, and drain the node if the job hangs on this GPU again."},
      {"skipped", kDiverged},
      {"other_operation", kDiverged},
      {"other_size", "Look for a tensor whose shape differs between the ranks, such as a last or ragged batch."},
      {"cycle", "Make all ranks enter their communicators' operations in the same order."},
      {"never_entered", "See what that rank is doing instead, with `ndtrace-cli stacks`."},
      {"none_finished",
       "Look at these hosts' ports and switches, and run the job with NCCL_DEBUG=WARN to see NCCL's own errors."},
      {"unknown", "See whether the hosts that did not answer are up, and ask again."}};
  return AdviceOr(by_cause, finding.cause, "See what these ranks are doing, with `ndtrace-cli stacks`.");
}

}  // namespace ndtrace
