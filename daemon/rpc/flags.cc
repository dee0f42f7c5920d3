#include "daemon/rpc/flags.h"

#include <grp.h>

#include <CLI/CLI.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/duration.h"
#include "base/status.h"
#include "daemon/analysis/hang/hang.h"
#include "daemon/node/history/database.h"
#include "daemon/rpc/certificates.h"

namespace ndtrace {
namespace {

// Some editors begin a file with a byte order mark, which CLI11 would take for part of the first name.
class ConfigWithoutBom : public CLI::ConfigTOML {
  std::vector<CLI::ConfigItem> from_config(std::istream& file) const override {
    const std::string text(std::istreambuf_iterator<char>(file), {});
    std::istringstream rest(std::string(absl::StripPrefix(text, "\xef\xbb\xbf")));
    return CLI::ConfigTOML::from_config(rest);
  }
};

absl::StatusOr<gid_t> ParseGroup(const std::string& name) {
  if (const group* found = getgrnam(name.c_str())) return found->gr_gid;
  if (gid_t id = 0; absl::SimpleAtoi(name, &id)) return id;
  return absl::InvalidArgumentError("there is no group '" + name + "'; give a group's name or number");
}

template <typename Value>
Value Checked(const char* flag, absl::StatusOr<Value> value) {
  if (!value.ok()) throw CLI::ValidationError(flag, absl::StrCat(value.status().message()));
  return *std::move(value);
}

// Adds an option whose text `parse` turns into `target`, or into a usage error.
CLI::Option* AddParsed(CLI::App& app, const char* flag, auto& target, auto parse, const char* help) {
  const auto take = [=, &target](const std::string& text) { target = Checked(flag, parse(text)); };
  return app.add_option_function<std::string>(flag, take, help);
}

absl::StatusOr<HostPort> ParseListenAddress(const std::string& text, uint16_t default_port) {
  NDT_ASSIGN_OR_RETURN(HostPort address, ParseHostPort(text));
  const bool low_port = address.port == 0 && text != address.host && !text.ends_with(']');
  if (!Subnet::Parse(address.host).ok() || low_port) {
    return absl::InvalidArgumentError(
        absl::StrCat("give a numeric address and perhaps a port from 1024, such as 0.0.0.0:", default_port));
  }
  if (address.port == 0) address.port = default_port;
  return address;
}

// Adds an option whose duration must not be below `least_ns` or above `most_ns`, as `range` explains.
template <typename Target>
CLI::Option* AddDuration(CLI::App& app, const char* flag, Target& target, const char* help, const char* range = "",
                         int64_t least_ns = 0, int64_t most_ns = kMaxTime) {
  const auto take = [=, &target](const std::string& text) {
    target = Checked(flag, ParseDurationNs(text));
    if (target < least_ns || target > most_ns) throw CLI::ValidationError(flag, range);
  };
  return app.add_option_function<std::string>(flag, take, help);
}

void AddPeerOptions(CLI::App& app, PeerOptions& peers) {
  using Words = std::vector<std::string>;
  const auto parse_listen = [](const std::string& text) { return ParseListenAddress(text, kDefaultPeerPort); };
  AddParsed(app, "--peer-listen", peers.listen, parse_listen,
            "Serve other daemons at this address, such as 0.0.0.0 or 10.1.0.5:7437 (default: nowhere)");
  // A file of options gives a list as several words.
  app.add_option_function<Words>(
      "--peers", [&](const Words& words) { peers.hosts = Checked("--peers", ReadHosts(absl::StrJoin(words, ","))); },
      "The cluster's hosts, as a list such as gpu[01-64] or a host file. No others are contacted");
  app.add_option_function<Words>(
         "--peer-subnets",
         [&](const Words& words) {
           for (const std::string& word : words)
             peers.subnets.push_back(Checked("--peer-subnets", Subnet::Parse(word)));
         },
         "Also allow the hosts in these, such as 10.1.0.0/16, when --hosts or Slurm names them")
      ->delimiter(',');
  AddParsed(app, "--certificates", peers.certificates, LoadCertificates,
            "The folder with ca.crt, node.crt and node.key");
  app.add_flag("--peer-plain-text", peers.plain_text,
               "Do without certificates. Whoever can reach the peer port can then act as any user");
  app.add_flag("--peer-admins", peers.admins, "Let other hosts' administrators see and control every job here");
  AddDuration(app, "--peer-timeout", peers.timeout_ns, "How long a silent host is waited for (default 3s)",
              "give a time from 100ms to 30s", 100 * kMillisecond, 30 * kSecond);
  app.add_option("--relay-hosts", peers.relay_hosts,
                 "How many hosts each relay serves, in a command to over twice as many (default 64)")
      ->check(CLI::Range(size_t{2}, kMostRelayHosts));
  AddDuration(app, "--lead", peers.lead_ns,
              "How far ahead `start` and `stop` set their time, so that all ranks act at once (default 300ms)",
              "give a time of at most 2s", 0, 2 * kSecond);
  app.final_callback([&] {
    if (peers.certificates && peers.plain_text) {
      throw CLI::ValidationError("give --certificates or --peer-plain-text, but not both");
    }
    if (peers.listen && !peers.certificates && !peers.plain_text && !IsLoopback(peers.listen->host)) {
      throw CLI::ValidationError("--peer-listen", "beyond loopback it needs --certificates, or else --peer-plain-text");
    }
  });
}

absl::StatusOr<std::optional<HostPort>> ParseMetricsAddress(const std::string& text) {
  if (text == "off") return std::nullopt;
  if (text.ends_with(":0") && !text.ends_with("::0")) return ParseListenAddress(text.substr(0, text.size() - 2), 0);
  return ParseListenAddress(text, kDefaultMetricsPort);
}

absl::StatusOr<double> ParseThreshold(const std::string& text) {
  double percent = 0;
  if (text.ends_with('%') && absl::SimpleAtod(absl::StripSuffix(text, "%"), &percent) && percent >= 1 &&
      percent <= 1e4) {
    return percent / 100;
  }
  return absl::InvalidArgumentError("give a rise from 1% to 10000%, such as 25%");
}

void AddMonitoringOptions(CLI::App& app, DaemonFlags& flags) {
  AddParsed(app, "--metrics-listen", flags.metrics, ParseMetricsAddress,
            "Serve Prometheus metrics at this address, or off (default 127.0.0.1:9437)")
      ->envname("NDTRACE_METRICS_LISTEN");
  AddDuration(app, "--stall-after", flags.node.least_stall_ns,
              "The shortest silence of a job that can be a stall (default 20s)", "give at least 2s", kLeastHangNs);
  app.add_option("--sysfs", flags.health.sysfs, "Where the host's sysfs is, for its ports and cgroups (default /sys)")
      ->check(CLI::ExistingDirectory);
  AutomaticOptions& automatic = flags.node.automatic;
  CLI::Option* enabled =
      AddParsed(app, "--auto-capture", automatic.threshold, ParseThreshold,
                "Record a job and keep the report when its step time rises by this much, such as 25% (default: never)");
  app.add_option("--auto-capture-steps", automatic.steps, "How many steps are then recorded")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str()
      ->needs(enabled);
  AddDuration(app, "--auto-capture-interval", automatic.interval_ns,
              "The least time between two automatic captures of a job (default 30m)", "give at least 10s", 10 * kSecond)
      ->needs(enabled);
  app.add_flag("--detach", automatic.detach, "Detach CUPTI after an automatic capture, where that is safe")
      ->needs(enabled);
}

void AddEventOptions(CLI::App& app, HistoryOptions& history) {
  AddParsed(app, "--slowdown", history.slowdown, ParseThreshold,
            "The lasting rise in a job's step time that is an event (default 25%)");
  app.add_option("--on-event", history.command,
                 "A shell command that gets each stall, slowdown, straggler, finding, hardware error and recovery as "
                 "JSON on its input");
  AddDuration(app, "--on-event-timeout", history.command_timeout_ns, "When that command is killed (default 30s)",
              "give a time of at most 10m", 0, 600 * kSecond);
}

void AddDiskOptions(CLI::App& app, DiskLimits& disk, HistoryOptions& history) {
  const auto add = [&](const char* name, int64_t& limit, int64_t unit, int64_t usual, int64_t least, const char* help) {
    limit = usual * unit;
    return app
        .add_option_function<int64_t>(
            name, [&limit, unit](int64_t count) { limit = count * unit; }, help)
        ->check(CLI::Range(least, DiskLimits::kNone / unit))
        ->default_str(absl::StrCat(usual));
  };
  add("--user-quota-mib", disk.user_bytes, 1 << 20, 8192, 1, "The disk space for one user's recordings");
  add("--max-disk-mib", disk.total_bytes, 1 << 20, 32768, 1, "The disk space for all recordings");
  add("--min-free-mib", disk.free_bytes, 1 << 20, 1024, 0, "What recordings leave free on their file system")
      ->envname("NDTRACE_MIN_FREE_MIB");
  add("--max-age-days", disk.age_ns, 86'400 * kSecond, 7, 1, "How long after its end a recording is removed");
  add("--history-mib", history.max_bytes, 1 << 20, kDefaultHistoryMib, 0,
      "The disk space for the history of jobs; 0 keeps none");
  add("--history-days", history.max_age_ns, 86'400 * kSecond, 90, 1, "How long after its end a job leaves the history");
}

}  // namespace

std::optional<int> ParseFlags(int argc, char** argv, DaemonFlags& flags) {
  CLI::App app("Collects traces from the GPU jobs on this host.", "ndtraced");
  app.footer(
      "Examples:\n  # As the systemd unit runs it\n  ndtraced --config /etc/ndtrace/ndtraced.conf\n"
      "  # For yourself, without root; give jobs and ndtrace-cli the same NDTRACE_RUNTIME_DIR\n"
      "  ndtraced --runtime-dir ~/ndtrace/run --state-dir ~/ndtrace/state");
  app.set_version_flag("--version", "ndtraced " NDTRACE_VERSION);
  app.set_config("--config", "", "A file of these options, one a line, as name = value");
  app.allow_config_extras(CLI::config_extras_mode::error);
  app.config_formatter(std::make_shared<ConfigWithoutBom>());
  app.add_option("--runtime-dir", flags.runtime_dir, "Where the sockets go")
      ->envname("NDTRACE_RUNTIME_DIR")
      ->capture_default_str();
  app.add_option("--state-dir", flags.state_dir, "Where recordings are kept")
      ->envname("NDTRACE_STATE_DIR")
      ->capture_default_str();
  app.add_option("--host-name", flags.node.name, "This host's name in captures (default: the kernel's)");
  AddParsed(app, "--admin-group", flags.server.admin_group, ParseGroup,
            "A group whose members, like root, see and control every job");
  AddDuration(app, "--default-duration", flags.node.default_duration_ns,
              "When a recording without --duration ends by itself (default 10m)");
  app.add_option("--digest-memory-mib", flags.digest_memory_mib, "The memory for making one recording's digests")
      ->check(CLI::Range(1, 1 << 30))
      ->capture_default_str();
  AddDiskOptions(app, flags.node.disk, flags.node.history);
  AddPeerOptions(app, flags.server.peers);
  AddMonitoringOptions(app, flags);
  AddEventOptions(app, flags.node.history);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    PrintMessage("ndtraced", absl::StrCat(error.what(), "; see `ndtraced --help`"));
    return 2;
  }
  return std::nullopt;
}

}  // namespace ndtrace
