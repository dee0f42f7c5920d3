#include "daemon/store/counters.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/store/block_file.h"

namespace ndtrace {
namespace {

// Deltas wrap around, so that any value can be stored.
int64_t WrappingSum(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) + b); }
int64_t WrappingDifference(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) - b); }

bool DecodeSamples(const pb::CounterSeries& stored, std::vector<CounterSample>& samples) {
  if (stored.time_ns_size() != stored.value_size() || !samples.empty()) return false;
  CounterSample sample;
  for (int i = 0; i < stored.time_ns_size(); ++i) {
    if (stored.time_ns(i) < 0 || stored.time_ns(i) > kMaxTime - int64_t{sample.time}) return false;
    sample = {sample.time + stored.time_ns(i), WrappingSum(sample.value, stored.value(i))};
    samples.push_back(sample);
  }
  return true;
}

}  // namespace

std::filesystem::path CountersPath(const std::filesystem::path& part) { return part / "counters"; }

absl::Status WriteCounters(const std::filesystem::path& part, const HostCounters& counters) {
  pb::Counters message;
  for (const auto& [key, series] : counters.series) {
    pb::CounterSeries& stored = *message.add_series();
    stored.set_name(key.name);
    stored.set_cumulative(series.cumulative);
    stored.set_instance(key.instance);
    stored.set_thread(key.thread);
    stored.set_gpu(key.gpu);
    stored.set_port(key.port);
    CounterSample before;
    for (const CounterSample& sample : series.samples) {
      stored.add_time_ns(sample.time - before.time);
      stored.add_value(WrappingDifference(sample.value, before.value));
      before = sample;
    }
  }
  for (const auto& [uuid, gpu] : counters.gpus) *message.add_gpus() = gpu;
  message.mutable_events()->Add(counters.events.begin(), counters.events.end());
  message.mutable_unread()->Add(counters.unread.begin(), counters.unread.end());
  return ReplaceBlockFile(CountersPath(part), [&](BlockWriter& writer) {
    return writer.Append(static_cast<pb::BlockType>(pb::COUNTERS_BLOCK), message);
  });
}

absl::StatusOr<HostCounters> ReadCounters(const std::filesystem::path& part) {
  NDT_ASSIGN_OR_RETURN(const BlockReader reader, BlockReader::Open(CountersPath(part)));
  const auto damaged = [&] { return absl::DataLossError(absl::StrCat(reader.path().string(), " is damaged")); };
  if (reader.blocks().empty() || reader.blocks()[0].type != pb::COUNTERS_BLOCK) return damaged();
  pb::Counters message;
  NDT_RETURN_IF_ERROR(reader.Read(reader.blocks()[0], message));
  HostCounters counters{.events = {message.events().begin(), message.events().end()},
                        .unread = {message.unread().begin(), message.unread().end()}};
  for (const pb::GpuIdentity& gpu : message.gpus()) counters.gpus[gpu.uuid()] = gpu;
  for (const pb::CounterSeries& stored : message.series()) {
    CounterSeries& series =
        counters.series[{stored.name(), stored.instance(), stored.thread(), stored.gpu(), stored.port()}];
    series.cumulative = stored.cumulative();
    if (!DecodeSamples(stored, series.samples)) return damaged();
  }
  return counters;
}

std::string NameGpu(const pb::GpuIdentity& gpu) {
  return absl::StrCat("GPU ", gpu.index(), " (", gpu.uuid(), gpu.pci_address().empty() ? "" : ", PCI ",
                      gpu.pci_address(), ")");
}

std::string NameDevice(const pb::HardwareEvent& event) {
  return event.has_gpu() ? NameGpu(event.gpu()) : "port " + event.port();
}

}  // namespace ndtrace
