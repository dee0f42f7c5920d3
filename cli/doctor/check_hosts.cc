#include <algorithm>
#include <fstream>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "cli/doctor/check.h"

namespace ndtrace {
namespace {

// Reports do not rest on wall clocks, but certificates and the choice of a shared folder's latest run do.
constexpr int64_t kMostWallSkewNs = 60 * kSecond;
constexpr char kRestartDaemon[] = "systemctl restart ndtraced; `journalctl -u ndtraced` says why it stopped";

Check CheckSockets(const std::filesystem::path& runtime_dir, const absl::StatusOr<pb::CheckReply>& reply) {
  const absl::Status agents = ConnectUnix(AgentSocket(runtime_dir)).status();
  const absl::Status control = ConnectUnix(ControlSocket(runtime_dir)).status();
  if (absl::IsNotFound(agents) && absl::IsNotFound(control)) {
    return {"sockets", Check::kWarning,
            absl::StrCat("no daemon in ", runtime_dir.string(), ", so only `ndtrace-cli run` can record"),
            absl::StrCat("systemctl start ndtraced, or set NDTRACE_RUNTIME_DIR to its folder. A container must mount ",
                         AgentSocket(runtime_dir).parent_path().string())};
  }
  if (agents.ok() && absl::IsNotFound(control)) {
    return {"sockets", Check::kOk, "agents can connect. There is no control socket, as in a job's container"};
  }
  for (const absl::Status& status : {agents, control, reply.status()}) {
    if (status.ok()) continue;
    return {"sockets", Check::kFailed,
            absl::IsUnimplemented(status) ? "the daemon is older than this program" : absl::StrCat(status.message()),
            absl::IsPermissionDenied(status) ? "chmod 755 the runtime folder and those above it" : kRestartDaemon};
  }
  return {"sockets", Check::kOk, absl::StrCat("the daemon in ", runtime_dir.string(), " answers")};
}

std::string FixForPeer(const std::string& problem) {
  if (absl::StrContains(problem, "not contacted")) return "Change that in this daemon's configuration, and restart it";
  if (absl::StrContains(problem, "its name")) return "Correct the name, or add it to DNS or /etc/hosts";
  return "See that ndtraced runs there with --peer-listen, that TCP reaches its peer port (7437 by default), and that "
         "both hosts have unexpired certificates of one authority";
}

Checks CheckPeers(const pb::CheckReply& reply) {
  std::map<std::string, std::vector<std::string>> by_problem, by_version;
  for (const pb::HostCheck& host : reply.hosts()) {
    (host.problem().empty() ? by_version[host.version()] : by_problem[host.problem()]).push_back(host.host());
  }
  Checks checks;
  for (const auto& [problem, hosts] : by_problem) {
    checks.push_back({"peers", Check::kFailed, absl::StrCat(ListSome(hosts), ": ", problem), FixForPeer(problem)});
  }
  for (const auto& [version, hosts] : by_version) {
    if (version == NDTRACE_VERSION) continue;
    checks.push_back({"peers", Check::kWarning,
                      absl::StrCat("ndtraced on ", ListSome(hosts), " is ", version.empty() ? "older" : version,
                                   ", and this program " NDTRACE_VERSION),
                      "Install one version everywhere, and restart the daemons"});
  }
  if (!checks.empty()) return checks;
  if (reply.hosts_size() == 1) return {{"peers", Check::kSkipped, "neither --peers nor --hosts names another host"}};
  return {{"peers", Check::kOk, absl::StrCat("all ", reply.hosts_size(), " hosts answer")}};
}

Check CheckClockSource() {
  std::string source = "unknown";
  std::ifstream("/sys/devices/system/clocksource/clocksource0/current_clocksource") >> source;
  if (source != "hpet" && source != "acpi_pm" && source != "jiffies") {
    return {"clocks", Check::kOk, "this host's clock source is " + source};
  }
  return {"clocks", Check::kWarning, absl::StrCat("the clock source is ", source, ", which makes timestamps slow"),
          "See in dmesg why the kernel gave up the TSC, and reboot"};
}

Checks CheckPeerClocks(const pb::CheckReply& reply) {
  std::vector<std::string> unprobed, skewed;
  int64_t slowest_ns = 0, most_skew_ns = 0;
  size_t probed = 0;
  for (int i = 1; i < reply.hosts_size(); ++i) {
    const pb::HostCheck& host = reply.hosts(i);
    if (!host.problem().empty() || host.version().empty()) continue;
    if (!host.has_round_trip_ns()) unprobed.push_back(host.host());
    probed += host.has_round_trip_ns();
    slowest_ns = std::max(slowest_ns, host.round_trip_ns());
    const int64_t skew_ns = std::abs(host.wall_skew_ns());
    if (skew_ns > kMostWallSkewNs) skewed.push_back(host.host());
    most_skew_ns = std::max(most_skew_ns, skew_ns);
  }
  Checks checks;
  if (probed > 0) {
    checks.push_back({"clocks", Check::kOk,
                      absl::StrCat("probes from ", Plural(probed, "other host"), " are answered within ",
                                   FormatDuration(slowest_ns))});
  }
  if (!unprobed.empty() && !reply.answers_probes()) {
    checks.push_back({"clocks", Check::kWarning,
                      "this daemon answers no probes, so recordings started here have wider clock bounds",
                      "Give it --peer-listen with a port that is free for UDP too, or start recordings on a GPU node"});
  } else if (!unprobed.empty()) {
    checks.push_back({"clocks", Check::kWarning,
                      absl::StrCat("probes from ", ListSome(unprobed), " go unanswered, which widens clock bounds"),
                      "Allow UDP on the peer port (7437 by default), both ways"});
  }
  if (!skewed.empty()) {
    checks.push_back({"clocks", Check::kWarning,
                      absl::StrCat("the wall clock of ", ListSome(skewed), " differs from this one by up to ",
                                   FormatDuration(most_skew_ns)),
                      "Run chrony or systemd-timesyncd on every host"});
  }
  return checks;
}

}  // namespace

Checks CheckHosts(const std::filesystem::path& runtime_dir, const absl::StatusOr<pb::CheckReply>& reply) {
  const Checks no_daemon = {{"peers", Check::kSkipped, "there is no daemon to ask"}};
  Checks checks = {CheckSockets(runtime_dir, reply)};
  for (const Checks& more : {reply.ok() ? CheckPeers(*reply) : no_daemon, Checks{CheckClockSource()},
                             reply.ok() ? CheckPeerClocks(*reply) : Checks()}) {
    checks.insert(checks.end(), more.begin(), more.end());
  }
  return checks;
}

}  // namespace ndtrace
