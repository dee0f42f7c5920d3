#include "daemon/node/health/port_reader.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "daemon/node/health/kernel_files.h"

namespace ndtrace {
namespace {

// A host may have hundreds of virtual functions.
constexpr size_t kMaxPorts = 64;
// Each of a ConnectX's counters is a command to its firmware.
constexpr int64_t kIdlePortPauseNs = 10 * kSecond;

// From "400 Gb/sec (4X NDR)" or "2.5 Gb/sec (1X SDR)".
std::optional<int64_t> InfinibandRateMbps(const std::string& text) {
  double gbps = 0;
  if (!absl::SimpleAtod(text.substr(0, text.find(' ')), &gbps) || !(gbps > 0 && gbps < 1e6)) return std::nullopt;
  return static_cast<int64_t>(gbps * 1000);
}

}  // namespace

struct PortReader::Port {
  std::string name;
  bool up = false;
  std::optional<int64_t> rate_mbps, downs, sent_bytes, pcie_width;
  std::vector<std::filesystem::path> error_files;
};

Readings PortReader::Read(const HealthDemand& demand) {
  Readings readings{.pause_ns = demand.has_jobs ? kSecond : kIdlePortPauseNs};
  for (const std::string& device : NamesIn(sysfs_ / "class/infiniband")) {
    for (const std::string& number : NamesIn(sysfs_ / "class/infiniband" / device / "ports"))
      ReadInfinibandPort(device, number, readings);
  }
  for (const std::string& name : NamesIn(sysfs_ / "class/net")) ReadInterface(name, readings);
  if (histories_.size() == kMaxPorts) readings.unread.push_back(absl::StrCat("ports after the first ", kMaxPorts));
  return readings;
}

bool PortReader::Follows(const std::string& name, bool up) const {
  return histories_.contains(name) || (up && histories_.size() < kMaxPorts);
}

void PortReader::ReadInfinibandPort(const std::string& device, const std::string& number, Readings& readings) {
  constexpr int kActive = 4;
  const std::filesystem::path card = sysfs_ / "class/infiniband" / device, folder = card / "ports" / number;
  Port port{.name = device + "/" + number, .up = ReadNumber(folder / "state") == kActive};
  if (!Follows(port.name, port.up)) return;
  port.rate_mbps = InfinibandRateMbps(ReadKernelFile(folder / "rate"));
  port.pcie_width = ReadNumber(card / "device/current_link_width");
  port.downs = ReadNumber(folder / "counters/link_downed");
  // Under RoCE it is the card's interface that counts them.
  if (const std::vector<std::string> interfaces = NamesIn(card / "device/net"); interfaces.size() == 1)
    port.downs = std::max(port.downs, ReadNumber(card / "device/net" / interfaces[0] / "carrier_down_count"));
  // The first is in words of four bytes. EFA has only the second.
  const std::optional<int64_t> words = ReadNumber(folder / "counters/port_xmit_data");
  port.sent_bytes = words ? 4 * *words : ReadNumber(folder / "hw_counters/tx_bytes");
  for (const char* file : {"symbol_error", "port_rcv_errors", "link_error_recovery"})
    port.error_files.push_back(folder / "counters" / file);
  Add(port, readings);
}

void PortReader::ReadInterface(const std::string& name, Readings& readings) {
  const std::filesystem::path folder = sysfs_ / "class/net" / name;
  if (std::error_code error; !std::filesystem::exists(folder / "device", error)) return;
  Port port{.name = name, .up = ReadKernelFile(folder / "operstate") == "up"};
  if (!Follows(port.name, port.up)) return;
  port.rate_mbps = ReadNumber(folder / "speed");
  port.pcie_width = ReadNumber(folder / "device/current_link_width");
  port.downs = ReadNumber(folder / "carrier_down_count");
  port.sent_bytes = ReadNumber(folder / "statistics/tx_bytes");
  port.error_files = {folder / "statistics/rx_errors", folder / "statistics/tx_errors"};
  Add(port, readings);
}

void PortReader::Add(const Port& port, Readings& readings) {
  History& history = histories_[port.name];
  const auto add_event = [&](const char* kind, const std::string& text) {
    readings.AddEvent(kind, text).set_port(port.name);
  };
  const int64_t downs = port.downs && history.downs ? *port.downs - *history.downs : 0;
  if (history.up && !port.up) {
    add_event("port_down", "its link is down");
  } else if (downs > 0 && history.up) {
    add_event("port_down", "its link went down and came back");
  }
  history.up = port.up;
  if (port.downs) history.downs = port.downs;

  int64_t new_errors = 0;
  std::optional<int64_t> errors;
  for (const std::filesystem::path& file : port.error_files) {
    // A file that cannot be read for once keeps its value, or its return would look like new errors.
    if (const std::optional<int64_t> count = ReadNumber(file)) {
      int64_t& last = history.errors.try_emplace(file, *count).first->second;
      new_errors += std::max<int64_t>(*count - std::exchange(last, *count), 0);
    }
    if (history.errors.contains(file)) errors = errors.value_or(0) + history.errors[file];
  }
  if (new_errors >= kLeastLinkErrors) add_event("port_errors", Plural(new_errors, "error") + " on its link");

  // A port that is down states a rate that means nothing.
  const int64_t rate_mbps = port.up ? port.rate_mbps.value_or(0) : 0;
  if (rate_mbps > 0) {
    const bool slow = rate_mbps < history.best_rate_mbps;
    if (!std::exchange(history.slow, slow) && slow) {
      add_event("slow_port", absl::StrCat("its rate fell from ", history.best_rate_mbps / 1000.0, " to ",
                                          rate_mbps / 1000.0, " Gb/s"));
    }
    history.best_rate_mbps = std::max(history.best_rate_mbps, rate_mbps);
  }
  const CounterKey owner{.port = port.name};
  readings.Add(owner, counter::kPortUp, port.up);
  if (rate_mbps > 0) readings.Add(owner, counter::kPortRate, rate_mbps);
  readings.Add(owner, counter::kPortDowns, port.downs);
  readings.Add(owner, counter::kPortErrors, errors);
  readings.Add(owner, counter::kPortSent, port.sent_bytes);
  readings.Add(owner, counter::kPortPcieWidth, port.pcie_width);
}

}  // namespace ndtrace
