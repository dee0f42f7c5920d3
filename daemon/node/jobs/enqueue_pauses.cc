#include "daemon/node/jobs/enqueue_pauses.h"

#include <algorithm>
#include <numeric>

#include "base/clock.h"
#include "base/hash.h"
#include "base/statistics.h"

namespace ndtrace {
namespace {

constexpr size_t kStepsWithPauses = 32;
constexpr int64_t kShortestComparedStepNs = 2 * kMillisecond;
constexpr int64_t kMostTimeOverSteps = 3;
constexpr int64_t kLedgerDelayNs = 100 * kMillisecond;
constexpr int64_t kBurstOneIn = 8;
constexpr size_t kMaxPauses = 256;
constexpr size_t kMaxCountedChannels = 12;
constexpr size_t kMaxPartnerCommunicators = 64;

}  // namespace

void EnqueuePauses::Add(const Operation& operation, const StepProgress& progress) {
  if (operation.flags & pb::OPERATION_CALL_ONLY) return;
  if (operation.flags & (pb::OPERATION_CAPTURED | pb::OPERATION_REPLAYED | pb::OPERATION_UNNUMBERED)) {
    unnumbered_ = true;
    return;
  }
  const int64_t time_ns = std::clamp<int64_t>(operation.time_ns, last_operation_ns_, kMaxTime);
  const int64_t pause_ns = time_ns - std::exchange(last_operation_ns_, time_ns);
  if (step_ns_ > 0 && Share(pause_ns, step_ns_) >= kLeastPauseShare) {
    while (pauses_.size() >= kMaxPauses && !steps_ns_.empty()) DropOldestStep();
    if (pauses_.size() < kMaxPauses) pauses_.push_back({first_step_ + steps_ns_.size(), time_ns, pause_ns, counts_});
  }
  if (!IsPointToPoint(operation.function)) {
    CountCollective(operation);
  } else if (partners_.size() < kMaxPartnerCommunicators || partners_.contains(operation.communicator)) {
    partners_[operation.communicator] |= uint64_t{1} << (static_cast<uint32_t>(operation.peer) % 64);
  }
  if (progress.stepped_ns != progress_.stepped_ns || progress.period != progress_.period) NoteStep(progress);
}

void EnqueuePauses::CountCollective(const Operation& operation) {
  auto found = std::ranges::find_if(counts_, [&](const Count& each) {
    return each.communicator == operation.communicator && each.function == operation.function;
  });
  if (found == counts_.end()) {
    if (counts_.size() < kMaxCountedChannels) counts_.emplace_back();
    found = counts_.end() - 1;
  }
  *found = {operation.communicator, operation.function, operation.sequence + 1};
  std::rotate(counts_.begin(), found, found + 1);
}

void EnqueuePauses::NoteStep(const StepProgress& progress) {
  if (progress.period != progress_.period || progress.stepped_ns == 0 || progress_.stepped_ns == 0) {
    progress_ = progress;
    pauses_.clear();
    steps_ns_.clear();
    step_ns_ = shortest_step_ns_ = 0;
    return;
  }
  // A step of equal parts, such as buckets, counts as several that come in a burst. They are joined again here.
  const int64_t took_ns = std::clamp<int64_t>(progress.stepped_ns - progress_.stepped_ns, 1, kMaxDuration);
  if (took_ns < shortest_step_ns_) return;
  progress_ = progress;
  steps_ns_.push_back(took_ns);
  if (steps_ns_.size() > kStepsWithPauses) DropOldestStep();
  const std::vector<int64_t> steps_ns(steps_ns_.begin(), steps_ns_.end());
  step_ns_ = Median(steps_ns);
  shortest_step_ns_ = Quantile(steps_ns, 0.9) / kBurstOneIn;
}

void EnqueuePauses::DropOldestStep() {
  steps_ns_.pop_front();
  ++first_step_;
  while (!pauses_.empty() && pauses_.front().step < first_step_) pauses_.pop_front();
}

size_t EnqueuePauses::bytes() const {
  constexpr size_t kEmptyDequesBytes = 3072, kPartnerNodeBytes = 64;
  return kEmptyDequesBytes + (pauses_.size() + 1) * (2 * sizeof(Pause) + counts_.capacity() * sizeof(Count)) +
         partners_.size() * kPartnerNodeBytes;
}

pb::RankEnqueues EnqueuePauses::Describe(const Definitions& definitions, ProcessTime now) const {
  pb::RankEnqueues result;
  // Layers and buckets can pass for steps. They come in bursts, between which lies most of the time.
  const int64_t total_ns = std::reduce(steps_ns_.begin(), steps_ns_.end()) + (now - ProcessTime{progress_.stepped_ns});
  if (step_ns_ != 0 &&
      (step_ns_ < kShortestComparedStepNs ||
       total_ns > kMostTimeOverSteps * step_ns_ * static_cast<int64_t>(steps_ns_.size() + 1) + kLedgerDelayNs)) {
    result.set_problem("has had steps too short or too uneven to compare");
  }
  if (unnumbered_) result.set_problem("has operations that its ledger cannot number, such as those in CUDA graphs");
  result.set_steps(steps_ns_.size());
  result.set_step_ns(step_ns_);
  for (const auto& [communicator, peers] : partners_) result.set_partners(result.partners() + MixBits(1, peers));
  std::map<std::pair<uint32_t, uint8_t>, int> places;
  for (const Count& each : counts_) {
    const auto communicator = definitions.communicators().find(each.communicator);
    if (communicator == definitions.communicators().end()) continue;
    places[{each.communicator, each.function}] = result.channels_size();
    pb::RankEnqueues::Channel& channel = *result.add_channels();
    channel.set_communicator(communicator->second.hash());
    channel.set_size(std::max(communicator->second.size(), 0));
    channel.set_function(each.function);
  }
  for (const Pause& each : pauses_) {
    if (each.step >= first_step_ + steps_ns_.size()) break;
    pb::RankEnqueues::Pause& pause = *result.add_pauses();
    pause.set_step(each.step - first_step_);
    pause.set_age_ns(now - ProcessTime{each.end_ns});
    pause.set_length_ns(each.length_ns);
    pause.mutable_counts()->Resize(result.channels_size(), 0);
    for (const Count& count : each.counts) {
      const auto place = places.find({count.communicator, count.function});
      if (place != places.end()) pause.set_counts(place->second, count.count);
    }
  }
  return result;
}

}  // namespace ndtrace
