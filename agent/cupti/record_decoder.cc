#include "agent/cupti/record_decoder.h"

#include <unistd.h>

#include <cstring>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "agent/core/driver.h"
#include "base/clock.h"
#include "base/limits.h"

namespace ndtrace::cupti {
namespace {

constexpr size_t kRecordsPerBatch = 16'384;

// Later versions of each record only add fields, so these serve CUPTI 12 and 13.
using KernelRecord = CUpti_ActivityKernel9;
using CopyRecord = CUpti_ActivityMemcpy5;
using PeerCopyRecord = CUpti_ActivityMemcpyPtoP4;
using MemsetRecord = CUpti_ActivityMemset4;
using SynchronizationRecord = CUpti_ActivitySynchronization;

template <typename Record>
const Record& As(const CUpti_Activity& record) {
  return reinterpret_cast<const Record&>(record);
}

void ForEachRecord(const Api& api, std::span<uint8_t> buffer, auto visit) {
  CUpti_Activity* record = nullptr;
  while (!buffer.empty() && api.ActivityGetNextRecord(buffer.data(), buffer.size(), &record) == CUPTI_SUCCESS) {
    visit(*record);
  }
}

const char* CopyName(int kind) {
  switch (kind) {
    case CUPTI_ACTIVITY_MEMCPY_KIND_HTOD:
      return "Memcpy HtoD";
    case CUPTI_ACTIVITY_MEMCPY_KIND_DTOH:
      return "Memcpy DtoH";
    case CUPTI_ACTIVITY_MEMCPY_KIND_DTOD:
      return "Memcpy DtoD";
    case CUPTI_ACTIVITY_MEMCPY_KIND_PTOP:
      return "Memcpy PtoP";
    default:
      return "Memcpy";
  }
}

const char* SynchronizationName(int type) {
  switch (type) {
    case CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_EVENT_SYNCHRONIZE:
      return "Event Sync";
    case CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_WAIT_EVENT:
      return "Stream Wait Event";
    case CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_SYNCHRONIZE:
      return "Stream Sync";
    default:
      return "Context Sync";
  }
}

bool IsTimed(uint64_t start, uint64_t end) {
  return start != 0 && start <= kMaxTime && end >= start && end - start <= kMaxDuration;
}

}  // namespace

RecordDecoder::RecordDecoder(const Api& api, LaunchWatcher& watcher, Outbox& outbox, Options options)
    : api_(api),
      watcher_(watcher),
      outbox_(outbox),
      options_(options),
      first_sample_(SampleClock()),
      last_sample_(first_sample_) {
  *records_.mutable_meta()->add_clock() = first_sample_;
}

uint64_t RecordDecoder::Now() const {
  uint64_t now = 0;
  api_.GetTimestamp(&now);
  return now;
}

void RecordDecoder::ExpectRecords(bool expect) { (expect ? expect_from_ : expect_until_) = Now(); }

void RecordDecoder::Ping() {
  ping_thread_ = gettid();
  if (const uint64_t now = Now(); PingDriver()) ping_ = now;
}

pb::ClockSample RecordDecoder::SampleClock() const {
  constexpr int kTries = 7;
  pb::ClockSample best;
  for (int i = 0; i < kTries; ++i) {
    const int64_t before_ns = MonotonicNs();
    const uint64_t cupti = Now();
    const int64_t half_ns = (MonotonicNs() - before_ns + 1) / 2;
    if (i > 0 && half_ns >= best.uncertainty_ns()) continue;
    best.set_cupti(cupti);
    best.set_monotonic_ns(before_ns + half_ns);
    best.set_uncertainty_ns(half_ns);
  }
  return best;
}

void RecordDecoder::Decode(std::span<uint8_t> buffer) {
  if (options_.launches_from_api_calls) last_sample_ = SampleClock();
  ForEachRecord(api_, buffer, [&](const CUpti_Activity& record) {
    switch (record.kind) {
      case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: {
        const auto& kernel = As<KernelRecord>(record);
        watcher_.pending().Delivered(kernel.correlationId);
        const uint64_t blocks = uint64_t{1} * kernel.gridX * kernel.gridY * kernel.gridZ;
        return AddActivity(kernel, pb::ACTIVITY_KERNEL, NameId(kernel.name), blocks);
      }
      case CUPTI_ACTIVITY_KIND_MEMCPY: {
        const auto& copy = As<CopyRecord>(record);
        return AddActivity(copy, pb::ACTIVITY_COPY, NameId(CopyName(copy.copyKind)), copy.bytes);
      }
      case CUPTI_ACTIVITY_KIND_MEMCPY2: {
        const auto& copy = As<PeerCopyRecord>(record);
        return AddActivity(copy, pb::ACTIVITY_COPY, NameId(CopyName(copy.copyKind)), copy.bytes);
      }
      case CUPTI_ACTIVITY_KIND_MEMSET:
        return AddActivity(As<MemsetRecord>(record), pb::ACTIVITY_MEMSET, NameId("Memset"),
                           As<MemsetRecord>(record).bytes);
      case CUPTI_ACTIVITY_KIND_DRIVER:
      case CUPTI_ACTIVITY_KIND_RUNTIME:
        return AddApiCall(As<CUpti_ActivityAPI>(record));
      case CUPTI_ACTIVITY_KIND_SYNCHRONIZATION: {
        const auto& sync = As<SynchronizationRecord>(record);
        if (!IsTimed(sync.start, sync.end)) return outbox_.CountLost(pb::RECORD_API_CALL, "unfinished_call", 1);
        return api_calls_.push_back({static_cast<int64_t>(sync.start), static_cast<int64_t>(sync.end - sync.start),
                                     NameId(SynchronizationName(sync.type)), 0, sync.correlationId});
      }
      default:
        return;  // A kind that another tool turned on.
    }
  });
  if (activities_.size() + api_calls_.size() + launches_.size() >= kRecordsPerBatch) Send();
}

void RecordDecoder::AddActivity(const auto& record, pb::ActivityKind kind, uint32_t name, uint64_t size) {
  const bool timed = IsTimed(record.start, record.end);
  activities_.push_back({.start = static_cast<int64_t>(timed ? record.start : 0),
                         .duration = static_cast<int64_t>(timed ? record.end - record.start : 0),
                         .kind = static_cast<uint8_t>(kind),
                         .name = name,
                         .device = record.deviceId,
                         .stream = record.streamId,
                         .correlation = record.correlationId,
                         .size = size,
                         .graph_node = record.graphNodeId,
                         .unfinished = !timed});
}

void RecordDecoder::AddApiCall(const CUpti_ActivityAPI& record) {
  if (!IsTimed(record.start, record.end)) {
    return outbox_.CountLost(pb::RECORD_API_CALL, "unfinished_call", options_.keep_api_calls);
  }
  latest_call_ = std::max(latest_call_, record.end);
  if (ping_thread_ != 0 && record.threadId == ping_thread_) return;
  const auto [call, is_new] = call_names_.try_emplace({record.kind, record.cbid});
  if (is_new) {
    const char* name = nullptr;
    const bool driver = record.kind == CUPTI_ACTIVITY_KIND_DRIVER;
    api_.GetCallbackName(driver ? CUPTI_CB_DOMAIN_DRIVER_API : CUPTI_CB_DOMAIN_RUNTIME_API, record.cbid, &name);
    call->second = {NameId(name), name != nullptr ? KindOfCall(name) : LaunchKind::kNone};
    saw_capture_ |= name != nullptr && (std::strstr(name, "BeginCapture") || std::strstr(name, "EndCapture"));
  }
  if (named_threads_.size() == kMaxThreads) named_threads_.clear();
  if (named_threads_.insert(record.threadId).second) {
    std::ifstream file(absl::StrCat("/proc/self/task/", record.threadId, "/comm"));
    if (std::string name; std::getline(file, name)) {
      pb::Thread& thread = *records_.mutable_meta()->add_threads();
      thread.set_id(record.threadId);
      thread.set_name(name);
    }
  }
  if (options_.launches_from_api_calls && call->second.kind != LaunchKind::kNone) {
    AddLaunch(record);
    const bool expected = record.returnValue == 0 && record.start > expect_from_ && record.end < expect_until_;
    if (expected) watcher_.pending().Launched(record.correlationId, call->second.kind == LaunchKind::kKernel);
  }
  if (options_.keep_api_calls) {
    api_calls_.push_back({static_cast<int64_t>(record.start), static_cast<int64_t>(record.end - record.start),
                          call->second.id, record.threadId, record.correlationId});
  }
}

void RecordDecoder::AddLaunch(const CUpti_ActivityAPI& record) {
  const int64_t ticks = last_sample_.cupti() - first_sample_.cupti();
  const double ns_per_tick =
      ticks > 0 ? static_cast<double>(last_sample_.monotonic_ns() - first_sample_.monotonic_ns()) / ticks : 1;
  const double ago_ns = (last_sample_.cupti() - static_cast<int64_t>(record.start)) * ns_per_tick;
  const int64_t now_ns = last_sample_.monotonic_ns();
  launches_.push_back(
      {now_ns - static_cast<int64_t>(std::clamp<double>(ago_ns, 0, now_ns)), record.threadId, record.correlationId});
}

uint32_t RecordDecoder::NameId(const char* name) {
  if (name == nullptr) return 0;
  if (names_.size() > kMaxNames) names_.clear();
  // CUPTI shares one copy of each name among its records, but an unloaded module's address may be used again.
  Outbox::Name& known = names_[name];
  if (known.id == 0 || std::strncmp(name, known.text.data(), kMaxNameBytes) != 0) known = outbox_.Intern(name);
  return known.id;
}

void RecordDecoder::Send() {
  last_sample_ = SampleClock();
  *records_.mutable_meta()->add_clock() = last_sample_;
  for (Activity& activity : activities_) {
    if (activity.unfinished) activity.start = last_sample_.cupti();
  }
  if (!activities_.empty()) EncodeRows(activities_, *records_.mutable_device()->mutable_activities());
  if (!api_calls_.empty()) EncodeRows(api_calls_, *records_.mutable_device()->mutable_api_calls());
  if (!launches_.empty()) EncodeRows(launches_, *records_.mutable_launches());
  outbox_.Push(std::exchange(records_, {}));
  activities_.clear();
  api_calls_.clear();
  launches_.clear();
}

RecordCounts RecordDecoder::Discard(const Api& api, LaunchWatcher& watcher, std::span<uint8_t> buffer) {
  RecordCounts counts{};
  ForEachRecord(api, buffer, [&](const CUpti_Activity& record) {
    switch (record.kind) {
      case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
        watcher.pending().Delivered(As<KernelRecord>(record).correlationId);
        [[fallthrough]];
      case CUPTI_ACTIVITY_KIND_MEMCPY:
      case CUPTI_ACTIVITY_KIND_MEMCPY2:
      case CUPTI_ACTIVITY_KIND_MEMSET:
        ++counts[pb::RECORD_ACTIVITY];
        break;
      case CUPTI_ACTIVITY_KIND_DRIVER:
      case CUPTI_ACTIVITY_KIND_RUNTIME:
      case CUPTI_ACTIVITY_KIND_SYNCHRONIZATION:
        ++counts[pb::RECORD_API_CALL];
        break;
      default:
        break;
    }
  });
  return counts;
}

}  // namespace ndtrace::cupti
