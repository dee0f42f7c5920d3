#include "daemon/node/health/xid_reader.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "daemon/node/health/nvml_session.h"

namespace ndtrace {
namespace {

constexpr unsigned kXidWaitMs = 250;
constexpr size_t kMaxXidsAtOnce = 64;
// The driver reports this one for each process that is killed while it uses a GPU.
constexpr uint64_t kCleanUpXid = 45;

std::string DescribeXid(uint64_t xid) {
  constexpr std::pair<uint64_t, const char*> kMeanings[] = {{13, "a kernel raised an exception"},
                                                            {31, "a kernel used an invalid address"},
                                                            {43, "the GPU stopped a faulty process"},
                                                            {48, "a double-bit ECC error"},
                                                            {63, "a row of memory is being remapped"},
                                                            {64, "a row of memory could not be remapped"},
                                                            {74, "an NVLink error"},
                                                            {79, "the GPU has fallen off the bus"},
                                                            {92, "many single-bit ECC errors"},
                                                            {94, "a contained ECC error"},
                                                            {95, "an uncontained ECC error"},
                                                            {109, "a context switch timed out"},
                                                            {119, "the GPU's firmware did not answer"},
                                                            {120, "the GPU's firmware failed"}};
  for (const auto& [number, meaning] : kMeanings) {
    if (number == xid) return absl::StrCat("Xid ", xid, " (", meaning, ")");
  }
  return absl::StrCat("Xid ", xid);
}

}  // namespace

struct XidReader::Session {
  ~Session() {
    if (set != nullptr) NDT_NVML(*nvml, nvmlEventSetFree, set);
  }

  std::unique_ptr<NvmlSession> nvml;
  nvmlEventSet_t set = nullptr;
  bool watches_all = true;
};

XidReader::XidReader(HealthSources sources) : sources_(std::move(sources)) {}
XidReader::~XidReader() = default;

Readings XidReader::Read(const HealthDemand& demand) {
  if (!demand.has_jobs) {
    session_.reset();
    return {};
  }
  if (!session_) {
    absl::StatusOr<std::unique_ptr<NvmlSession>> opened = NvmlSession::Open(sources_);
    if (!opened.ok()) return {.pause_ns = kNvmlRetryNs};  // GpuReader gives the reason.
    session_ = std::make_unique<Session>();
    const NvmlSession& nvml = *(session_->nvml = *std::move(opened));
    if (NDT_NVML(nvml, nvmlEventSetCreate, &session_->set) != NVML_SUCCESS) session_->set = nullptr;
    for (const NvmlSession::Gpu& gpu : nvml.gpus()) {
      session_->watches_all &=
          session_->set != nullptr && NDT_NVML(nvml, nvmlDeviceRegisterEvents, gpu.handle,
                                               nvmlEventTypeXidCriticalError, session_->set) == NVML_SUCCESS;
    }
  }
  Readings readings;
  if (!session_->watches_all) readings.unread.emplace_back("Xids (the driver refuses to report them)");
  const std::vector<NvmlSession::Gpu>& gpus = session_->nvml->gpus();
  for (size_t count = 0; session_->set != nullptr && count < kMaxXidsAtOnce; ++count) {
    nvmlEventData_t data{};
    const nvmlReturn_t result =
        NDT_NVML(*session_->nvml, nvmlEventSetWait_v2, session_->set, &data, count == 0 ? kXidWaitMs : 0);
    if (result == NVML_ERROR_TIMEOUT) readings.pause_ns = 10 * kMillisecond;
    if (result != NVML_SUCCESS) break;
    const auto gpu = std::ranges::find(gpus, data.device, &NvmlSession::Gpu::handle);
    if (gpu == gpus.end() || data.eventData == kCleanUpXid) continue;
    pb::HardwareEvent& event = readings.AddEvent("xid", DescribeXid(data.eventData));
    event.set_xid(data.eventData);
    *event.mutable_gpu() = gpu->identity;
  }
  return readings;
}

}  // namespace ndtrace
