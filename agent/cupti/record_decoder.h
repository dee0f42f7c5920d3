#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "agent/core/outbox.h"
#include "agent/cupti/api.h"
#include "agent/cupti/launch_watcher.h"

namespace ndtrace::cupti {

// Turns CUPTI's buffers into batches, for one recording. Used by the recorder's thread alone.
class RecordDecoder {
 public:
  struct Options {
    bool keep_api_calls = false;
    bool launches_from_api_calls = false;
  };

  RecordDecoder(const Api& api, LaunchWatcher& watcher, Outbox& outbox, Options options);

  void Decode(std::span<uint8_t> buffer);
  // Queues what has been decoded, with a new clock sample.
  void Send();

  // Without launch callbacks, kernels whose launch call lies between these two moments must have records.
  void ExpectRecords(bool expect);
  // False once a graph has been captured unseen by callbacks: those launches look like any other, and run nothing.
  bool launches_are_kernels() const { return !saw_capture_; }

  // Makes a call that CUPTI should record if its driver records are on. It is not stored.
  void Ping();
  bool ping_answered() const { return latest_call_ >= ping_; }

  // Counts the records of a buffer that there is no room for. Safe on any thread.
  static RecordCounts Discard(const Api& api, LaunchWatcher& watcher, std::span<uint8_t> buffer);

 private:
  struct CallName {
    uint32_t id = 0;
    LaunchKind kind = LaunchKind::kNone;
  };

  uint64_t Now() const;
  pb::ClockSample SampleClock() const;
  void AddActivity(const auto& record, pb::ActivityKind kind, uint32_t name, uint64_t size);
  void AddApiCall(const CUpti_ActivityAPI& record);
  void AddLaunch(const CUpti_ActivityAPI& record);
  uint32_t NameId(const char* name);

  const Api& api_;
  LaunchWatcher& watcher_;
  Outbox& outbox_;
  const Options options_;
  const pb::ClockSample first_sample_;
  pb::ClockSample last_sample_;
  bool saw_capture_ = false;
  uint32_t ping_thread_ = 0;
  // These are on CUPTI's clock.
  uint64_t expect_from_ = UINT64_MAX;
  uint64_t expect_until_ = UINT64_MAX;
  uint64_t ping_ = 0;
  uint64_t latest_call_ = 0;

  pb::Records records_;
  std::vector<Activity> activities_;
  std::vector<ApiCall> api_calls_;
  std::vector<Launch> launches_;
  absl::flat_hash_map<const char*, Outbox::Name> names_;
  absl::flat_hash_map<std::pair<int, uint32_t>, CallName> call_names_;
  absl::flat_hash_set<uint32_t> named_threads_;
};

}  // namespace ndtrace::cupti
