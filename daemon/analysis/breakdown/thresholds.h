#pragma once

#include <cstddef>

namespace ndtrace {

// Every limit by which the analysis tells a fault from ordinary variation.
struct Thresholds {
  // A rank against its peers.
  size_t min_steps = 2;  // One step cannot show that a difference lasts.
  // Every host pauses at times, so among more ranks than each of these, a delay must show in one more step.
  size_t large_job_sizes[2] = {64, 1024};
  double min_share_of_step = 0.01;  // A smaller loss is not worth a user's time.
  double most_of_excess = 0.5;      // Thread blocks or a whole replica explain an excess if they show half of it.
  double similar_kernels = 0.1;     // With no mesh, a rank that logs or checks more still does its peers' work,
  double same_kernels = 0.01;       // and batches of other sizes change a few kernels.

  // A lasting excess. Jitter is the deviation that two thirds of all ranks' steps stay within.
  double jitter_quantile = 0.68;
  double standard_errors = 3;          // Beyond those that the worst of so many ranks reaches by chance.
  size_t min_stretch_steps = 4;        // An excess that begins or ends in the recording must last this long,
  double stretch_standard_errors = 2;  // and needs these more, since there are many stretches to choose from.
  double absent_jitters = 4;           // A step is without the excess if it lies this far below it.

  // An excess in single steps.
  double spike_jitters = 6;           // Jitter has longer tails than a normal distribution.
  double min_share_in_spikes = 0.02;  // Of all steps' time. Every rank has a bad step now and then.
  double share_times_spikes = 0.1;    // The fewer they are, the more they must cost: two 5%, and five 2%.
  double spikes_over_others = 4;      // A rank is named if it has this many times the others' spikes.
  size_t min_wandering_steps = 3;     // With fewer, spikes on several ranks may be unrelated,
  double min_wandering_share = 0.05;  // and with less cost they are the jitter of a busy machine.

  double slow_gpu_ratio = 1.06;     // Healthy GPUs of one model differ by a few percent,
  double slow_step_ratio = 1.1;     // and by more in a single step.
  double long_stage_ratio = 1.07;   // Stages always differ: the first has no input gradient, and the last has the loss.
  double same_blocks_share = 0.01;  // Below this, a difference in thread blocks would be printed as 100%.
  double varying_blocks_share = 0.02;  // With this jitter in thread blocks, batches or routing differ in each step.
  double packed_batch_jitter = 0.1;    // No GPU's speed varies so. Packed sequences do, with the same thread blocks.
  double confined_share = 0.75;        // An excess is confined to some kernels if they hold this much of it.
  double general_share = 0.3;          // A slow GPU shows at least this much of its slowdown in most kernels.

  double slow_host_ratio = 1.5;  // Where hosts set the pace, their ordinary differences show as idle time.
  double slow_host_share_of_step[2] = {0.02, 0.05};  // The rank that logs is always a little late. Between these,
  double slow_host_share_of_compute = 0.08;          // the limit is this share of the time that the GPU computes.
  // Of hosts that all barely keep up, the slowest for the moment gets all the idle time, in many short gaps. Such idle
  // time must exceed what the usual rank reaches in its bad steps.
  double bad_step_quantile = 0.9;
  double launch_bound_compute_share = 0.5;  // Where GPUs compute less than this, the host must also be busy longer.
  double full_queue_kernels = 200;          // Queued on average. CUDA blocks launches at about a thousand.
  double stall_share = 0.01;                // Of a step. A shorter gap is too thin to be picked out of a timeline,
  double min_stall_ns = 200'000;            // and one under this is the time of a few launches.
  double ordinary_gap_share = 0.03;         // Of a step. Python's own work between two launches takes up to this long.
  double min_pause_share = 0.1;             // Of a step. A shorter pause in single steps is jitter,
  double min_drag_share = 0.5;              // and so is less than this in many short gaps.
  double spell_share_of_steps = 0.75;       // A host that is late in fewer steps than this
  double min_spell_share = 0.08;    // must be late by this share of a step, since a neighbour on its core can cost 5%.
  double dominant_delay_ratio = 2;  // Beside a delay this much longer, a host's own may be a mere side effect.
  double max_share_beside_longer = 0.33;  // A fault of its own would show in the other steps too.
  double min_wandering_pause_ns = 1e7;    // The scheduler takes any thread off its core for a few milliseconds.
  double begun_pass_share = 0.001;        // Of its thread blocks. A gap before that may be a wait for the batch.

  int min_link_samples = 3;          // Fewer have no median that one delay could not move.
  double min_link_bytes = 64 << 10;  // A smaller operation's time is latency, and says little about the link.
  double baseline_quantile = 0.25;   // The median link may be slow too, since one rank is in most links of a small job.
  double slow_link_ratio = 2;        // Healthy links differ by less, and a link that lost half its lanes by as much.
  // The median time over the best. A link that lacks bandwidth takes about as long each time. Delays that come and go
  // have other causes, such as NCCL's proxy threads sharing a core.
  double steady_link_ratio = 1.3;
  double healthy_link_quantile = 0.9;  // A slow link must be slower than the healthy ones, their outliers aside,
  size_t min_links_for_quantile = 10;  // and fewer links than this have no tenth to set aside.

  int max_reduction_over_compute = 20;      // Shorter compute after a gradient reduction is only its bookkeeping.
  double no_overlap_share = 0.02;           // Kernels that run in turn still overlap a little at their edges.
  double some_overlap_share = 0.3;          // This much shows that the job is set up to overlap its reductions.
  double whole_job_share = 0.5;             // Stages differ in what they can overlap, so half the ranks stand for all.
  double negligible_backward_share = 0.05;  // Of a backward pass. Such a rest, often the embedding's, hides nothing.

  // Causes. Whatever can be held against the lost time must account for `most_of_excess` of it.
  double sample_reach_ns = 1e9;         // GPUs and ports are read once a second.
  double min_sampled_share = 0.5;       // Of the steps' time. Samples of less may have missed the fault.
  double most_of_steps = 0.5;           // A process that is on the GPU for less of their time cannot slow them all.
  double min_other_utilization = 0.05;  // Monitoring tools and idle contexts use less.
  double min_clock_deficit = 0.03;      // Healthy GPUs at their power limit differ by this much.
  double min_throttled_share = 0.2;     // The driver turns a slowdown on and off, so samples see it only at times.
  double min_errors = 100;              // A few corrected errors cost no time that could be measured,
  double errors_over_peers = 10;        // and some links always have a few.
  double host_counter_ratio = 2;        // A host that works longer also waits for a core somewhat longer.
  double major_fault_ns = 1e5;          // What a fast disk takes.
  double min_remote_numa_share = 0.75;  // Threads that are not pinned are on the wrong node half of the time.
  double max_remote_numa_ratio = 1.5;   // Remote memory makes launches no slower than this.
  double slow_rate_share = 0.75;        // A link that loses lanes or a generation loses half its rate.
  double busy_port_share = 0.1;         // Of the busiest port's bytes. Ports for storage and management send less.

  double min_explained_share = 0.05;  // The verdict explains copies, reductions and a CPU optimizer from this cost on.
  double min_offloaded_bytes = 1 << 20;  // Less than this in a step is losses and token ids, not an optimizer's state.
  double outliers_share = 0.02;          // An all-clear mentions outlier steps that cost this much,
  double long_outlier_ratio = 2;         // or that take this many times the median.
  double outlier_step_ratio = 1.15;      // In a very steady job, a step that barely stands out is of no interest,
  double outlier_step_deviations = 5;    // and in a noisy one it must exceed this many median deviations.
  double long_backward_ratio = 4;        // Backward normally takes two to three times as long as forward.
  double max_replay_error = 0.1;     // A replay that leaves more of a step unexplained could be off by a whole fault.
  double min_stated_saving = 0.005;  // A smaller saving is within the replay's error.

  // Stacks. A frame or a cause explains a slow host if it has over this share of the host's excess over its peers,
  double stack_share_of_excess = 0.5;
  double stack_ratio = 2;        // and takes this many times as long as on those.
  size_t min_stack_samples = 5;  // With fewer, chance decides.

  // Two captures. However many steps they have, runs of one job drift apart as their steps do, within these shares.
  double run_drift_deviations = 2;
  double run_drift_share[2] = {0.02, 0.05};
  double change_standard_errors = 4;  // Steps are not independent, so the usual 2 or 3 would be too few.
  double overlap_change = 0.05;       // Overlap moves by a few points between runs of one job.
};

inline constexpr Thresholds kThresholds;

}  // namespace ndtrace
