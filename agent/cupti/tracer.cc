#include "agent/cupti/tracer.h"

#include <algorithm>
#include <bit>

#include "agent/core/journal.h"
#include "base/clock.h"
#include "base/status.h"

namespace ndtrace::cupti {
namespace {

// Buffers whose pages stay with the process during a recording.
constexpr size_t kWarmBuffers = 64;
constexpr int64_t kEnablePatienceNs = 3 * kSecond;
constexpr int64_t kLateEnablePollNs = 10 * kMillisecond;
constexpr int64_t kDisablePatienceNs = 100 * kMillisecond;

// A busy thread's latest buffer always holds an unfinished kernel, so it comes back only some time after it is full,
// and a process that is killed loses all of it. A buffer therefore gets room for about 30 ms of records, or for more
// when the host is so far ahead that the pool could run out. Each new buffer costs the launching thread a wake-up of
// CUPTI's, so a burst does not wait for the next flush to get larger ones. Only finished records count, since slow
// kernels can be launched quickly.
size_t BufferSize(size_t bytes_per_flush, size_t burst_bytes, int64_t burst_ns, size_t buffers_out) {
  constexpr size_t kSmallest = size_t{8} << 10;
  constexpr int64_t kRoomNs = 30 * kMillisecond;
  const size_t by_burst = burst_bytes * kRoomNs / std::max(burst_ns, 2 * kRoomNs);
  return std::clamp(std::bit_ceil(std::max({bytes_per_flush / 16, by_burst, buffers_out * 256})), kSmallest,
                    BufferPool::kBufferBytes);
}

constexpr char kNotAskedBefore[] = "an earlier recording left it attached, and CUDA graphs may have run unseen since";
constexpr char kNeverIdle[] =
    "its GPU was never known to be idle, as it is when torch.cuda.synchronize() returns with no other thread in CUDA";

constinit std::atomic<Tracer*> the_tracer{nullptr};
// CUPTI hands buffers back on the thread that flushes, which may as well decode them there and then.
constinit thread_local bool flushing_here = false;

}  // namespace

Tracer::Tracer(const Api& api, Outbox& outbox, size_t backlog_bytes)
    : api_(api), outbox_(outbox), max_backlog_bytes_(std::max(backlog_bytes, 2 * BufferPool::kBufferBytes)) {
  the_tracer = this;
}

void Tracer::OnBufferRequested(uint8_t** buffer, size_t* size, size_t* max_records) {
  Tracer& self = *the_tracer;
  *buffer = self.pool_.Acquire();
  const int64_t burst_ns = MonotonicNs() - self.burst_began_ns_;
  *size = *buffer != nullptr ? BufferSize(self.recent_bytes_, self.burst_bytes_, burst_ns, self.pool_.in_use()) : 0;
  *max_records = 0;
}

void Tracer::OnBufferCompleted(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*size*/,
                               size_t valid) {
  Tracer& self = *the_tracer;
  if (!self.pool_.Owns(buffer)) return;  // Another profiler lent it before we took the callbacks over.
  if (valid > 0) self.last_delivery_ns_ = MonotonicNs();
  if (flushing_here) return self.Consume({buffer, valid});
  if (self.burst_bytes_.fetch_add(valid) == 0) self.burst_began_ns_ = MonotonicNs();
  if ((self.backlog_bytes_ += valid) <= self.max_backlog_bytes_ && self.completed_.TryPush({buffer, valid})) return;
  self.backlog_bytes_ -= valid;
  self.last_discard_ns_ = MonotonicNs();
  const RecordCounts counts = RecordDecoder::Discard(self.api_, self.watcher_, {buffer, valid});
  for (size_t kind = 0; kind < counts.size(); ++kind) self.discarded_[kind] += counts[kind];
  self.pool_.Release(buffer);
}

void Tracer::Consume(CompletedBuffer filled) {
  if (decoder_) decoder_->Decode({filled.data, filled.bytes});
  pool_.Release(filled.data);
  bytes_since_flush_ += filled.bytes;
  last_progress_ns_ = MonotonicNs();
}

absl::Status Tracer::Prepare(pb::Level level, bool detach) {
  detaching_ = false;
  if (!pool_.Reserve()) return absl::ResourceExhaustedError("no address space for CUPTI's buffers; raise `ulimit -v`");
  journal.launches.Prefault();
  full_ = level == pb::LEVEL_FULL;
  subscribed_ = watcher_.Subscribe().ok();
  // Well ahead of Enable, so that launches which began unseen have returned by then.
  if (subscribed_) NDT_RETURN_IF_ERROR(watcher_.EnableCallbacks(/*with_memsets=*/full_));
  if (!subscribed_) watcher_.detacher().Forbid(kOtherProfiler);
  if (detach && detach_obstacle() == nullptr) {
    NDT_RETURN_IF_ERROR(watcher_.WatchForDetaching());
    detaching_ = true;
  }
  return api_.Check(api_.ActivityRegisterCallbacks(OnBufferRequested, OnBufferCompleted),
                    "cuptiActivityRegisterCallbacks");
}

absl::Status Tracer::Enable(uint32_t epoch, const std::function<bool()>& keep_waiting) {
  // With no decoder yet, this throws away whatever came late for an earlier recording.
  if (BuffersHeldByCupti() > 0) Flush(/*forced=*/true);
  for (std::atomic<uint64_t>& count : discarded_) count = 0;
  dropped_by_cupti_ = recent_bytes_ = burst_bytes_ = bytes_since_flush_ = 0;
  last_ping_ns_ = silent_since_ns_ = 0;
  decoder_.emplace(api_, watcher_, outbox_, RecordDecoder::Options{full_, !subscribed_});
  decoder_->Send();

  std::vector<CUpti_ActivityKind> kinds;
  if (full_ || !subscribed_) {
    kinds = {CUPTI_ACTIVITY_KIND_RUNTIME, CUPTI_ACTIVITY_KIND_DRIVER};
    if (CUpti_ActivityThreadIdType type{}; api_.GetThreadIdType(&type) == CUPTI_SUCCESS) thread_id_type_ = type;
    api_.SetThreadIdType(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM);
  }
  // A matrix product often comes with a memset, whose record costs the GPU as much as a kernel's and decides nothing.
  if (full_) kinds.insert(kinds.end(), {CUPTI_ACTIVITY_KIND_SYNCHRONIZATION, CUPTI_ACTIVITY_KIND_MEMSET});
  // The plain KERNEL kind would make kernels run one at a time.
  kinds.insert(kinds.end(),
               {CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY2, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL});

  absl::Status outcome;
  const auto enable = [&] {
    journal.epoch = epoch;
    for (const CUpti_ActivityKind kind : kinds) {
      outcome = api_.Check(api_.ActivityEnable(kind), "cuptiActivityEnable");
      if (!outcome.ok()) return;
      enabled_.push_back(kind);
    }
    watcher_.ExpectRecords(true);
    decoder_->ExpectRecords(true);
  };
  LaunchGate& gate = watcher_.gate();
  std::optional<int64_t> held_ns = gate.RunBetweenLaunches(kEnablePatienceNs, enable);
  // This may take long, so the other threads are now held only when the gate has been seen empty.
  while (!held_ns && keep_waiting()) {
    if (gate.AwaitEmpty(kLateEnablePollNs)) held_ns = gate.RunBetweenLaunches(0, enable);
  }
  if (!held_ns) {
    return absl::UnavailableError("it recorded no kernels, as a thread stayed in one copy or launch until the end");
  }
  held_ns_ = *held_ns;
  return outcome;
}

void Tracer::DecodeCompleted() {
  completed_.Drain([&](const CompletedBuffer& filled) {
    Consume(filled);
    backlog_bytes_ -= filled.bytes;
  });
  outbox_.CountLost(pb::RECORD_ACTIVITY, "cupti_backlog_full", discarded_[pb::RECORD_ACTIVITY].exchange(0));
  outbox_.CountLost(full_ ? pb::RECORD_API_CALL : pb::RECORD_LAUNCH, "cupti_backlog_full",
                    discarded_[pb::RECORD_API_CALL].exchange(0));
}

// Without callbacks no launch is seen but through CUPTI's records, so only a call of our own shows that they still
// come.
void Tracer::Ping() {
  if (subscribed_ || enabled_.empty()) return;
  last_ping_ns_ = MonotonicNs();
  decoder_->Ping();
}

void Tracer::Flush(bool forced) {
  DecodeCompleted();
  Ping();
  flushing_here = true;
  api_.ActivityFlushAll(forced ? CUPTI_ACTIVITY_FLAG_FLUSH_FORCED : 0);
  flushing_here = false;
  DecodeCompleted();
  size_t dropped = 0;
  api_.ActivityGetNumDroppedRecords(nullptr, 0, &dropped);
  if (!decoder_) return;
  dropped_by_cupti_ += dropped;
  outbox_.CountLost(pb::RECORD_ACTIVITY, "dropped_by_cupti", dropped);
  decoder_->Send();
  pool_.Trim(kWarmBuffers);
  recent_bytes_ = std::exchange(bytes_since_flush_, 0);
  burst_bytes_ = 0;
  if (last_delivery_ns_ >= silent_since_ns_) silent_since_ns_ = 0;
  if (silent_since_ns_ == 0 && LastExpectedRecordNs() > last_delivery_ns_) silent_since_ns_ = LastExpectedRecordNs();
}

void Tracer::Disable() {
  Ping();
  const auto disable = [&] {
    watcher_.ExpectRecords(false);
    if (decoder_) decoder_->ExpectRecords(false);
    for (; !enabled_.empty(); enabled_.pop_back()) api_.ActivityDisable(enabled_.back());
  };
  // Beside a launch this has not been seen to do harm, and a stuck job's recording has to end.
  if (!watcher_.gate().RunBetweenLaunches(kDisablePatienceNs, disable)) disable();
  last_progress_ns_ = MonotonicNs();
}

bool Tracer::drained() const {
  if (!decoder_) return true;
  const int64_t quiet_ns = MonotonicNs() - last_progress_ns_;
  const bool kernels_in = subscribed_ && watcher_.pending().Count() <= dropped_by_cupti_;
  if (BuffersHeldByCupti() == 0) return kernels_in || quiet_ns > 200 * kMillisecond;
  // A buffer that is still out may hold a graph's kernels or a copy, or nothing at all.
  return kernels_in && quiet_ns > (watcher_.saw_graph_launch() ? 2 * kSecond : 200 * kMillisecond);
}

void Tracer::Finish() {
  cut_off_ = false;
  if (decoder_) {
    Flush(/*forced=*/true);
    cut_off_ = subscribed_ ? LastExpectedRecordNs() > last_delivery_ns_
                           : !decoder_->ping_answered() && last_discard_ns_ < last_ping_ns_;
    if (cut_off_) stolen_buffers_ = pool_.in_use();
    const uint64_t undelivered = subscribed_ || decoder_->launches_are_kernels() ? watcher_.pending().Count() : 0;
    outbox_.CountLost(pb::RECORD_ACTIVITY, "never_delivered", undelivered - std::min(undelivered, dropped_by_cupti_));
    decoder_.reset();
  }
  if (thread_id_type_) api_.SetThreadIdType(*std::exchange(thread_id_type_, std::nullopt));
  pool_.Trim(0);
  if (cut_off_) watcher_.detacher().Forbid(kOtherProfiler);
  if (!detaching_) return LeaveAttached(kNotAskedBefore);
  watcher_.detacher().Arm();
}

bool Tracer::StopDetaching(bool recording_follows) {
  if (!std::exchange(detaching_, false)) return false;
  const bool detached = watcher_.detacher().Disarm();
  if (detached) {
    watcher_.ForgetSubscription();
    DecodeCompleted();
    stolen_buffers_ = pool_.in_use();
  } else if (!recording_follows) {
    LeaveAttached(kNeverIdle);
  }
  return detached;
}

void Tracer::LeaveAttached(const char* reason) {
  watcher_.detacher().Forbid(reason);
  watcher_.Unsubscribe();
}

}  // namespace ndtrace::cupti
