#include "daemon/digest/span_builder.h"

#include <algorithm>

#include "base/clock.h"
#include "base/sorting.h"

namespace ndtrace {
namespace {

// Work starts within this many activities of its place in the order of launches.
constexpr size_t kReorderWindow = size_t{1} << 15;
constexpr size_t kWindowSize = size_t{1} << 18;
// About how long an idle GPU takes from the beginning of a launch call to the kernel's start.
constexpr int64_t kLaunchLatencyNs = 20 * kMicrosecond;
// A shorter pattern is a loop within a step, and would give nearly as many spans as there are kernels.
constexpr size_t kShortestStep = 3;
constexpr int64_t kCopyLeadNs = 50 * kMicrosecond;
// A thread has paused if it launches nothing for this long, beyond kPauseFactor times its usual gap.
constexpr int64_t kShortestPauseNs = 200 * kMicrosecond;
constexpr int64_t kPauseFactor = 4;
constexpr size_t kMaxRunningKernels = 256;
// A straggler spends little time in the kernel in which its peers wait, so not only the costliest are sampled.
constexpr size_t kMostSampledKernels = 32;

}  // namespace

void SpanBuilder::Overlap::Cover(int64_t from_ns, int64_t to_ns) {
  to_ns = std::min(to_ns, end_ns);
  if (to_ns <= std::max(from_ns, start_ns)) return;
  hidden_ns += to_ns - std::max(from_ns, start_ns);
  own_hidden_ns += std::max<int64_t>(to_ns - std::max(from_ns, own_from_ns), 0);
  hidden_until_ns = to_ns;
}

void SpanBuilder::Add(const Work& work) {
  Item& item = window_.emplace_back(Item{work});
  if (work.name >= context_.kinds.size()) item.work.name = 0;
  if (work.kind == pb::ACTIVITY_KERNEL) {
    item.kind = context_.kinds[item.work.name];
    saw_optimizer_ |= item.kind == Span::kOptimizer;
    head_.set_kernels(head_.kernels() + 1);
    pb::KernelTotal& total = totals_[item.work.name];
    total.set_count(total.count() + 1);
    total.set_total_ns(std::min(total.total_ns() + (work.end_ns - work.start_ns), kMaxTime));
    total.set_longest_ns(std::max(total.longest_ns(), work.end_ns - work.start_ns));
    if (item.work.name < samplers_.size() && context_.sampled[item.work.name] && !work.unfinished) {
      samplers_[item.work.name].Add({work.start_ns, work.end_ns});
    }
  } else if (work.kind == pb::ACTIVITY_MEMSET) {
    head_.set_memsets(head_.memsets() + 1);
  } else {
    head_.set_copies(head_.copies() + 1);
  }
  if (work.graph_node != 0) item.flags |= Span::kInGraph;
  if (work.unfinished) {
    item.flags |= Span::kUnfinished;
    head_.set_unfinished(head_.unfinished() + 1);
  } else {
    AttributeTime(item);
  }
  if (window_.size() == kWindowSize) BuildSpans(/*all=*/false);
}

void SpanBuilder::AttributeTime(Item& item) {
  const Work& work = item.work;
  if (any_until_ns_ == kNever) head_.set_first_start_ns(any_until_ns_ = work.start_ns);
  item.idle_ns = std::max<int64_t>(work.start_ns - any_until_ns_, 0);
  head_.set_idle_ns(head_.idle_ns() + item.idle_ns);
  AttributeCopyTime(work.start_ns);
  if (work.kind != pb::ACTIVITY_KERNEL && work.end_ns > any_until_ns_) last_copy_ = window_.size() - 1;
  any_until_ns_ = std::max(any_until_ns_, work.end_ns);
  if (work.kind != pb::ACTIVITY_KERNEL) return;

  std::erase_if(running_, [&](uint32_t index) { return overlaps_[index].end_ns <= work.start_ns; });
  if (item.kind == Span::kCommunication) {
    const int64_t own_from_ns = std::clamp(communication_until_ns_, work.start_ns, work.end_ns);
    communication_until_ns_ = std::max(communication_until_ns_, work.end_ns);
    item.overlap = overlaps_.size();
    if (running_.size() < kMaxRunningKernels) running_.push_back(item.overlap);
    overlaps_.push_back({work.start_ns, own_from_ns, work.end_ns});
    overlaps_.back().Cover(work.start_ns, compute_until_ns_);
  } else if (work.end_ns > compute_until_ns_) {
    const int64_t from_ns = std::max(work.start_ns, compute_until_ns_);
    compute_until_ns_ = work.end_ns;
    item.busy_ns = work.end_ns - from_ns;
    head_.set_compute_ns(head_.compute_ns() + item.busy_ns);
    for (const uint32_t index : running_) overlaps_[index].Cover(from_ns, work.end_ns);
  }
}

// Whatever was active since the last activity began, and is no kernel, is a copy or a memset.
void SpanBuilder::AttributeCopyTime(int64_t until_ns) {
  const int64_t from_ns =
      std::max({std::exchange(copies_counted_ns_, until_ns), compute_until_ns_, communication_until_ns_});
  const int64_t to_ns = std::min(until_ns, any_until_ns_);
  if (from_ns != kNever && to_ns > from_ns)
    window_[std::min(last_copy_, window_.size() - 1)].copy_ns += to_ns - from_ns;
}

void SpanBuilder::BuildSpans(bool all) {
  if (all && !window_.empty()) AttributeCopyTime(any_until_ns_);
  SortMostlySorted(window_, 0, [](const Item& a, const Item& b) { return a.work.order < b.work.order; });
  size_t count = all ? window_.size() : window_.size() - kReorderWindow;
  if (!saw_optimizer_) count = MarkRepeats(count, all);
  for (size_t i = 0; i < count; ++i) AddToSpan(window_[i]);
  window_.erase(window_.begin(), window_.begin() + count);
}

// With no optimizer kernel to end them, steps can only be found as repetitions, and kernel names do not reach the
// digest. Returns how many items to gather now, so that no repetition is cut in two.
size_t SpanBuilder::MarkRepeats(size_t count, bool all) {
  std::vector<uint32_t> names(count);
  for (size_t i = 0; i < count; ++i) names[i] = window_[i].work.name;
  std::vector<size_t> starts = pattern_.FindRepetitions(names);
  if (starts.empty()) {
    RepeatingPattern pattern = RepeatingPattern::Find(names);
    if (pattern.size() < kShortestStep) return count;
    pattern_ = std::move(pattern);
    starts = pattern_.FindRepetitions(names);
  }
  for (const size_t start : starts) {
    window_[start].flags |= Span::kBeginsRepeat;
    window_[start + pattern_.size() - 1].flags |= Span::kEndsRepeat;
  }
  return all ? count : std::max(starts.back() + pattern_.size(), count - pattern_.size());
}

bool SpanBuilder::FollowsPause(const Work& work) {
  if (work.launch_ns == 0) return false;
  const int64_t before_ns = std::exchange(last_launch_ns_[work.thread], work.launch_ns);
  if (before_ns == 0 || before_ns >= work.launch_ns) return false;
  const int64_t gap_ns = work.launch_ns - before_ns, limit_ns = kShortestPauseNs + kPauseFactor * usual_launch_gap_ns_;
  usual_launch_gap_ns_ += (std::min(gap_ns, limit_ns) - usual_launch_gap_ns_) / 32;
  return gap_ns > limit_ns;
}

Span& SpanBuilder::SpanFor(const Item& item) {
  const Work& work = item.work;
  const bool autograd = context_.threads.IsAutograd(work.thread, work.launch_ns);
  // A copy whose launch is unknown stays with the work around it.
  if (work.launch_ns == 0 && work.kind != pb::ACTIVITY_KERNEL && item.flags == 0 && open_.size() == 1) {
    return spans_[open_.begin()->second.index];
  }
  if (autograd != std::exchange(in_autograd_, autograd) || item.kind == Span::kCommunication ||
      (item.flags & Span::kBeginsRepeat) != 0) {
    open_.clear();
  }
  const bool paused = FollowsPause(work);
  const int64_t graph_launch = work.graph_node != 0 ? work.order : 0;
  if (const auto open = open_.find(work.thread); open != open_.end()) {
    Span& span = spans_[open->second.index];
    // Copies well before the first kernel, such as that of a loss to the host, are no part of what follows.
    const bool only_early_copies =
        span.kernels == 0 && work.kind == pb::ACTIVITY_KERNEL && work.start_ns - span.start_ns > kCopyLeadNs;
    const bool waited = paused || (open->second.copied_to_host && work.kind == pb::ACTIVITY_KERNEL);
    if (!only_early_copies && !waited && span.kind == item.kind && span.has(Span::kUnfinished) == work.unfinished &&
        work.launch_ns < open->second.next_edge_ns && graph_launch == open->second.graph_launch) {
      return span;
    }
  }
  if (item.kind != Span::kCommunication) {
    const auto edge = std::ranges::upper_bound(context_.range_edges_ns, work.launch_ns);
    open_[work.thread] = {spans_.size(), edge == context_.range_edges_ns.end() ? kMaxTime + 1 : *edge, graph_launch};
  }
  return spans_.emplace_back(Span{.start_ns = work.start_ns,
                                  .launch_ns = work.launch_ns,
                                  .thread = work.thread,
                                  .kind = item.kind,
                                  .flags = static_cast<uint8_t>(autograd ? Span::kAutograd : 0)});
}

// A thread that runs no Python just then, as autograd's mostly does not, is waiting for the main thread.
void SpanBuilder::NoteWaitForHost(uint32_t thread, int64_t from_ns, int64_t to_ns) {
  const std::vector<StackSample>& samples = context_.samples;
  size_t first = std::ranges::lower_bound(samples, from_ns, {}, &StackSample::time_ns) - samples.begin();
  for (size_t end = first; first < samples.size() && samples[first].time_ns < to_ns; first = end) {
    size_t chosen = first;
    for (; end < samples.size() && samples[end].time_ns == samples[first].time_ns; ++end) {
      if (samples[end].thread == thread) chosen = end;
    }
    waited_samples_.push_back(chosen);
  }
}

void SpanBuilder::AddToSpan(const Item& item) {
  const Work& work = item.work;
  Span& span = SpanFor(item);
  const int64_t end_ns = std::max(span.end_ns(), work.end_ns);
  span.start_ns = std::min(span.start_ns, work.start_ns);
  span.duration_ns = end_ns - span.start_ns;
  span.busy_ns += item.busy_ns;
  span.copy_ns += item.copy_ns;
  span.flags |= item.flags;
  if (work.kind == pb::ACTIVITY_COPY && work.name < context_.directions.size()) {
    const Direction direction = context_.directions[work.name];
    if (direction == Direction::kToDevice) span.to_device_bytes += work.size;
    if (direction == Direction::kToHost) span.to_host_bytes += work.size;
    const auto open = open_.find(work.thread);
    if (direction == Direction::kToHost && open != open_.end()) open->second.copied_to_host = true;
  }

  const int64_t idle_from_ns = work.start_ns - item.idle_ns;
  const int64_t host_ns =
      work.launch_ns == 0 ? 0 : std::clamp<int64_t>(work.launch_ns + kLaunchLatencyNs - idle_from_ns, 0, item.idle_ns);
  span.idle_host_ns += host_ns;
  if (host_ns > 0 && !context_.samples.empty()) NoteWaitForHost(work.thread, idle_from_ns, idle_from_ns + host_ns);
  span.idle_stream_ns += item.idle_ns - host_ns;

  const bool is_kernel = work.kind == pb::ACTIVITY_KERNEL;
  if (span.kernels == 0) {
    span.stream = work.stream;
    span.name = work.name;
  }
  if (is_kernel) {
    ++span.kernels;
    span.blocks += work.size;
    if (work.launch_ns != 0 && !work.unfinished) {
      span.launch_delay_ns =
          std::min(span.launch_delay_ns + std::max<int64_t>(work.start_ns - work.launch_ns, 0), kMaxDuration);
    }
  }
  if (item.kind == Span::kCommunication) {
    const auto index = static_cast<uint32_t>(spans_.size() - 1);
    keys_.push_back({index, work.correlation(), work.graph_node});
    if (!work.unfinished) overlaps_[item.overlap].span = index;
  }
  if ((item.flags & Span::kEndsRepeat) != 0) open_.clear();
}

std::vector<KernelKey> SpanBuilder::Finish(Digest& digest) {
  BuildSpans(/*all=*/true);
  for (const Overlap& overlap : overlaps_) {
    Span& span = spans_[overlap.span];
    const int64_t own_ns = overlap.end_ns - overlap.own_from_ns;
    span.hidden_ns = overlap.hidden_ns;
    span.exposed_ns = own_ns - overlap.own_hidden_ns;
    span.exposed_tail_ns = overlap.end_ns - std::max(overlap.hidden_until_ns, overlap.own_from_ns);
    head_.set_communication_ns(head_.communication_ns() + own_ns);
    head_.set_hidden_ns(head_.hidden_ns() + overlap.own_hidden_ns);
  }
  if (any_until_ns_ != kNever) head_.set_last_end_ns(any_until_ns_);
  for (uint32_t name = 0; name < totals_.size(); ++name) {
    totals_[name].set_name(name);
    totals_[name].set_communication(context_.kinds[name] == Span::kCommunication);
  }
  std::erase_if(totals_, [](const pb::KernelTotal& total) { return total.count() == 0; });
  std::stable_sort(totals_.begin(), totals_.end(),
                   [](const auto& a, const auto& b) { return a.total_ns() > b.total_ns(); });
  size_t sampled = 0;
  for (pb::KernelTotal& total : totals_) {
    const uint32_t name = total.name();
    if (name < samplers_.size() && context_.sampled[name] && sampled++ < kMostSampledKernels) {
      samplers_[name].CopyTo(total);
    }
  }
  head_.mutable_kernel_totals()->Assign(totals_.begin(), totals_.end());
  digest.head = std::move(head_);
  digest.spans = std::move(spans_);
  return std::move(keys_);
}

}  // namespace ndtrace
