#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "agent/core/outbox.h"
#include "agent/core/ring.h"
#include "agent/cupti/api.h"
#include "agent/cupti/buffer_pool.h"
#include "agent/cupti/launch_watcher.h"
#include "agent/cupti/record_decoder.h"

namespace ndtrace::cupti {

// Turns CUPTI's records on and off and gets them into the outbox. Nothing here synchronises with the GPU.
//
// A recording is Prepare, Enable, any number of DecodeCompleted and Flush, Disable, more of those until drained(), and
// Finish. One that is to detach CUPTI then needs StopDetaching. One thread at a time calls these. CUPTI's buffer
// callbacks carry no argument and may come late, so there is one tracer in a process and it is never destroyed.
class Tracer {
 public:
  Tracer(const Api& api, Outbox& outbox, size_t backlog_bytes);

  // Does the slow part of starting. After a failure of this or Enable, call Disable and Finish.
  absl::Status Prepare(pb::Level level, bool detach);
  // Sets journal.epoch. If a thread stays inside one launch or copy for 3 s, this goes on waiting for as long as
  // `keep_waiting` says so, and is then Unavailable.
  absl::Status Enable(uint32_t epoch, const std::function<bool()>& keep_waiting);

  // Decodes the buffers that CUPTI has given back.
  void DecodeCompleted();
  // A plain flush withholds any buffer with an unfinished kernel. A forced one delivers it, and those kernels never get
  // their times.
  void Flush(bool forced);

  void Disable();
  // Whether every kernel that was launched has been delivered.
  bool drained() const;
  void Finish();

  // Whether a job's thread may yet detach CUPTI after the last recording.
  bool waits_to_detach() { return detaching_ && !watcher_.detacher().detached() && detach_obstacle() == nullptr; }
  // Returns whether it has done so. If not, only a recording that follows at once keeps that possible.
  bool StopDetaching(bool recording_follows);
  const char* detach_obstacle() { return watcher_.detacher().obstacle(); }

  // Whether CUPTI holds so many buffers that the recording must end before it is refused one.
  bool short_of_buffers() const { return pool_.in_use() > BufferPool::kBuffers * 3 / 4; }
  // For how long there has been something to record, while CUPTI gave no record at all.
  int64_t silence_ns() const { return silent_since_ns_ == 0 ? 0 : LastExpectedRecordNs() - silent_since_ns_; }
  // After Finish: whether the records stopped before the recording did. Another profiler causes that, with no error, by
  // registering its own buffer callbacks or by turning records off.
  bool was_cut_off() const { return cut_off_; }
  bool sees_launch_callbacks() const { return subscribed_; }
  // Whether another profiler has been refused CUPTI's callbacks during this recording.
  bool refused_a_profiler() const { return watcher_.saw_refused_subscriber(); }
  // How long Enable held back the job's launches.
  int64_t held_ns() const { return held_ns_; }

 private:
  struct CompletedBuffer {
    uint8_t* data;
    size_t bytes;
  };

  static void CUPTIAPI OnBufferRequested(uint8_t** buffer, size_t* size, size_t* max_records);
  static void CUPTIAPI OnBufferCompleted(CUcontext context, uint32_t stream, uint8_t* buffer, size_t size,
                                         size_t valid);
  void Consume(CompletedBuffer filled);
  void Ping();
  void LeaveAttached(const char* reason);
  int64_t LastExpectedRecordNs() const { return subscribed_ ? watcher_.last_expected_ns() : last_ping_ns_; }
  size_t BuffersHeldByCupti() const { return pool_.in_use() - std::min(pool_.in_use(), stolen_buffers_); }

  const Api api_;
  Outbox& outbox_;
  const size_t max_backlog_bytes_;
  BufferPool pool_;
  LaunchWatcher watcher_{api_};
  Ring<CompletedBuffer, BufferPool::kBuffers> completed_;
  std::atomic<size_t> backlog_bytes_{0};
  std::atomic<size_t> recent_bytes_{0};     // Delivered in the last period between flushes.
  std::atomic<size_t> burst_bytes_{0};      // Delivered since the last flush,
  std::atomic<int64_t> burst_began_ns_{0};  // from this time on.
  std::atomic<int64_t> last_delivery_ns_{0};
  std::atomic<int64_t> last_discard_ns_{0};
  std::atomic<uint64_t> discarded_[pb::RecordKind_ARRAYSIZE]{};

  bool subscribed_ = false;
  bool full_ = false;
  bool detaching_ = false;
  std::vector<CUpti_ActivityKind> enabled_;
  std::optional<CUpti_ActivityThreadIdType> thread_id_type_;  // CUPTI's earlier setting, to be restored.
  std::optional<RecordDecoder> decoder_;
  uint64_t dropped_by_cupti_ = 0;
  size_t bytes_since_flush_ = 0;
  size_t stolen_buffers_ = 0;  // CUPTI handed them to another profiler.
  bool cut_off_ = false;
  int64_t last_ping_ns_ = 0;
  int64_t silent_since_ns_ = 0;
  int64_t last_progress_ns_ = 0;
  int64_t held_ns_ = 0;
};

}  // namespace ndtrace::cupti
