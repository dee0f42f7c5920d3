#pragma once

#include <cstddef>

namespace ndtrace {

// Every limit by which the analysis tells a fault from ordinary variation.
struct Thresholds {
  // A rank against its peers.
  size_t min_steps = 2;             // One step cannot show that a difference lasts.
  double persistent_share = 0.75;   // A fault shows in most steps, while jitter favours each rank in about half.
  double most_of_excess = 0.5;      // A step shows an excess, or thread blocks explain it, if they have half of it.
  double min_share_of_step = 0.01;  // A smaller loss is not worth a user's time.
  double slow_gpu_ratio = 1.06;     // Healthy GPUs of one model differ by a few percent.
  double long_stage_ratio = 1.07;   // Stages always differ: the first has no input gradient, and the last has the loss.
  double same_blocks_share = 0.01;  // Below this, a difference in thread blocks would be printed as 100%.

  double slow_host_ratio = 1.5;              // Where hosts set the pace, their ordinary differences show as idle time.
  double slow_host_share_of_compute = 0.03;  // The peers' idle time may be near zero, which makes any ratio large.
  // Every host pauses at times, so among more ranks than each of these, a pause must show in one more step.
  size_t slow_host_job_sizes[2] = {64, 1024};

  int min_link_samples = 3;          // Fewer have no median that one delay could not move.
  double min_link_bytes = 64 << 10;  // A smaller operation's time is latency, and says little about the link.
  double baseline_quantile = 0.25;   // The median link may be slow too, since one rank is in most links of a small job.
  double slow_link_ratio = 2;        // Healthy links differ by less, and a link that lost half its lanes by as much.
  // The median time over the best. A link that lacks bandwidth takes about as long each time. Delays that come and go
  // have other causes, such as NCCL's proxy threads sharing a core.
  double steady_link_ratio = 1.3;
  double erratic_link_ratio = 5;       // Such delays deserve a warning only when they dwarf the transfer.
  double healthy_link_quantile = 0.9;  // A slow link must be slower than the healthy ones, their outliers aside,
  size_t min_links_for_quantile = 10;  // and fewer links than this have no tenth to set aside.

  int max_reduction_over_compute = 20;  // Shorter compute after a gradient reduction is only its bookkeeping.
  double no_overlap_share = 0.02;       // Kernels that run in turn still overlap a little at their edges.
  double some_overlap_share = 0.3;      // This much shows that the job is set up to overlap its reductions.
  double whole_job_share = 0.5;         // Stages differ in what they can overlap, so half the ranks stand for all.

  double outlier_step_ratio = 1.15;    // In a very steady job, a step that barely stands out is of no interest,
  double outlier_step_deviations = 5;  // and in a noisy one it must exceed this many median deviations.
  double long_backward_ratio = 4;      // Backward normally takes two to three times as long as forward.
  double min_stated_saving = 0.005;    // A smaller saving is within the replay's error.
  double overlap_change = 0.05;        // Overlap moves by a few points between runs of one job.
};

inline constexpr Thresholds kThresholds;

}  // namespace ndtrace
