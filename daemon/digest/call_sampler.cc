#include "daemon/digest/call_sampler.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "proto/records.h"

namespace ndtrace {
namespace {

constexpr size_t kSampledGaps = 12;
// Gaps that agree in this many bits count as equal, and the earlier call wins. In a very regular job the choice would
// otherwise follow each rank's own noise.
constexpr int kGapBits = 6;

int64_t RoundedGap(int64_t gap_ns) {
  const int dropped = std::max(static_cast<int>(std::bit_width<uint64_t>(gap_ns)) - kGapBits, 0);
  return gap_ns >> dropped << dropped;
}

}  // namespace

void CallSampler::Add(SampledCall call) {
  if (awaiting_next_ != nullptr) std::exchange(awaiting_next_, nullptr)->next = call;
  const int64_t before_ns = std::exchange(last_end_ns_, call.end_ns);
  const int64_t gap_ns = before_ns == 0 ? 0 : RoundedGap(std::max<int64_t>(call.end_ns - before_ns, 0));
  if (gap_ns <= least_gap_ns_) return;
  const auto weakest = [&] {
    return std::ranges::min_element(entries_, {}, [](const Entry& e) { return std::pair(e.gap_ns, -e.call.end_ns); });
  };
  awaiting_next_ = entries_.size() < kSampledGaps ? &entries_.emplace_back() : &*weakest();
  *awaiting_next_ = {gap_ns, call, call};
  if (entries_.size() == kSampledGaps) least_gap_ns_ = weakest()->gap_ns;
}

void CallSampler::CopyTo(pb::KernelTotal& total) const {
  std::vector<SampledCall> calls;
  for (const Entry& entry : entries_) calls.insert(calls.end(), {entry.call, entry.next});
  std::ranges::sort(calls, {}, [](const SampledCall& call) { return std::pair(call.end_ns, call.start_ns); });
  calls.erase(std::unique(calls.begin(), calls.end()), calls.end());
  int64_t before_ns = 0;
  for (const SampledCall& call : calls) {
    total.add_sampled_end_ns(call.end_ns - std::exchange(before_ns, call.end_ns));
    total.add_sampled_duration_ns(call.end_ns - call.start_ns);
  }
}

std::vector<SampledCall> SampledCalls(const pb::KernelTotal& total) {
  const int count = total.sampled_end_ns_size();
  if (count != total.sampled_duration_ns_size() || count > 2 * kSampledGaps) return {};
  std::vector<SampledCall> calls;
  int64_t end_ns = 0;
  for (int i = 0; i < count; ++i) {
    const int64_t step_ns = total.sampled_end_ns(i), duration_ns = total.sampled_duration_ns(i);
    if (step_ns < 0 || step_ns > kMaxTime - end_ns || duration_ns < 0 || duration_ns > kMaxDuration) return {};
    end_ns += step_ns;
    calls.push_back({end_ns - duration_ns, end_ns});
  }
  return calls;
}

}  // namespace ndtrace
