#include <grp.h>
#include <sys/stat.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "daemon/analysis/hang/hang.h"
#include "daemon/clock/probe_service.h"
#include "daemon/server/certificates.h"
#include "daemon/server/duration.h"
#include "daemon/server/host.h"
#include "daemon/server/metrics.h"
#include "daemon/server/metrics_server.h"
#include "daemon/server/server.h"
#include "daemon/server/supervisor.h"
#include "daemon/server/worker.h"

namespace ndtrace {
namespace {

struct Flags {
  std::string runtime_dir = kDefaultRuntimeDir;
  std::string state_dir = "/var/lib/ndtrace";
  std::string host_name = HostName();
  std::optional<gid_t> admin_group;
  int64_t default_duration_ns = HostOptions().default_duration_ns;
  uint64_t digest_memory_mib = kDefaultWorkerMemoryMib;
  PeerOptions peers;
  DiskLimits disk;
  AutomaticOptions automatic;
  int64_t least_stall_ns = HostOptions().least_stall_ns;
  std::optional<HostPort> metrics = HostPort{"127.0.0.1", kDefaultMetricsPort};
};

// Some editors begin a file with a byte order mark, which CLI11 would take for part of the first name.
class ConfigWithoutBom : public CLI::ConfigTOML {
  std::vector<CLI::ConfigItem> from_config(std::istream& file) const override {
    const std::string text(std::istreambuf_iterator<char>(file), {});
    std::istringstream rest(std::string(absl::StripPrefix(text, "\xef\xbb\xbf")));
    return CLI::ConfigTOML::from_config(rest);
  }
};

void Log(const std::string& line) { std::fprintf(stderr, "ndtraced: %s\n", Printable(line).c_str()); }

gid_t GroupId(const std::string& name) {
  if (const group* found = getgrnam(name.c_str())) return found->gr_gid;
  gid_t id = 0;
  if (!absl::SimpleAtoi(name, &id)) {
    throw CLI::ValidationError("--admin-group", "there is no group '" + name + "'; give a group's name or number");
  }
  return id;
}

template <typename Value>
Value Checked(const char* flag, absl::StatusOr<Value> value) {
  if (!value.ok()) throw CLI::ValidationError(flag, absl::StrCat(value.status().message()));
  return *std::move(value);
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

void AddPeerOptions(CLI::App& app, PeerOptions& peers) {
  using Words = std::vector<std::string>;
  app.add_option_function<std::string>(
      "--peer-listen",
      [&](const std::string& text) {
        peers.listen = Checked("--peer-listen", ParseListenAddress(text, kDefaultPeerPort));
      },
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
  app.add_option_function<std::string>(
      "--certificates",
      [&](const std::string& folder) { peers.certificates = Checked("--certificates", LoadCertificates(folder)); },
      "The folder with ca.crt, node.crt and node.key");
  app.add_flag("--peer-plain-text", peers.plain_text,
               "Do without certificates. Whoever can reach the peer port can then act as any user");
  app.add_flag("--peer-admins", peers.admins, "Let other hosts' administrators see and control every job here");
  app.add_option_function<std::string>(
      "--peer-timeout",
      [&](const std::string& text) {
        peers.timeout_ns = Checked("--peer-timeout", ParseDurationNs(text));
        if (peers.timeout_ns < 100 * kMillisecond || peers.timeout_ns > 30 * kSecond) {
          throw CLI::ValidationError("--peer-timeout", "give a time from 100ms to 30s");
        }
      },
      "How long a silent host is waited for (default 3s)");
  app.add_option_function<std::string>(
      "--lead",
      [&](const std::string& text) {
        peers.lead_ns = Checked("--lead", ParseDurationNs(text));
        if (peers.lead_ns > 2 * kSecond) throw CLI::ValidationError("--lead", "give a time of at most 2s");
      },
      "How far ahead `start` and `stop` set their time, so that all ranks act at once (default 300ms)");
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

void AddMonitoringOptions(CLI::App& app, Flags& flags) {
  app.add_option_function<std::string>(
         "--metrics-listen",
         [&](const std::string& text) { flags.metrics = Checked("--metrics-listen", ParseMetricsAddress(text)); },
         "Serve Prometheus metrics at this address, or off (default 127.0.0.1:9437)")
      ->envname("NDTRACE_METRICS_LISTEN");
  app.add_option_function<std::string>(
      "--stall-after",
      [&](const std::string& text) {
        flags.least_stall_ns = Checked("--stall-after", ParseDurationNs(text));
        if (flags.least_stall_ns < kLeastHangNs) throw CLI::ValidationError("--stall-after", "give at least 2s");
      },
      "The shortest silence of a job that can be a stall (default 20s)");
  AutomaticOptions& automatic = flags.automatic;
  CLI::Option* enabled = app.add_option_function<std::string>(
      "--auto-capture",
      [&](const std::string& text) { automatic.threshold = Checked("--auto-capture", ParseThreshold(text)); },
      "Record a job and keep the report when its step time rises by this much, such as 25% (default: never)");
  app.add_option("--auto-capture-steps", automatic.steps, "How many steps are then recorded")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str()
      ->needs(enabled);
  app.add_option_function<std::string>(
         "--auto-capture-interval",
         [&](const std::string& text) {
           automatic.interval_ns = Checked("--auto-capture-interval", ParseDurationNs(text));
           if (automatic.interval_ns < 10 * kSecond) {
             throw CLI::ValidationError("--auto-capture-interval", "give at least 10s");
           }
         },
         "The least time between two automatic captures of a job (default 30m)")
      ->needs(enabled);
  automatic.write_report = [&](const auto& capture) { return ReportInChild(capture, flags.digest_memory_mib); };
}

void AddDiskOptions(CLI::App& app, DiskLimits& disk) {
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
}

std::unique_ptr<MetricsServer> StartMetrics(const std::optional<HostPort>& address, Host& host) {
  if (!address) return nullptr;
  auto server =
      MetricsServer::Start(*address, [&host] { return RenderMetrics(host.Measures(), host.options().state_dir); });
  Log(server.ok() ? absl::StrCat("metrics are at http://", (*server)->address().ToString(), "/metrics")
                  : absl::StrCat("no metrics: ", server.status().message(), "; choose another with --metrics-listen"));
  return std::move(server).value_or(nullptr);
}

std::unique_ptr<ProbeService> StartProbes(const PeerOptions& peers) {
  if (!peers.listen) return nullptr;
  auto probes = ProbeService::Start(peers.listen->host, peers.listen->port, HostClockId());
  if (!probes.ok()) Log(absl::StrCat(probes.status().message(), "; clocks will rest on matched operations"));
  return std::move(probes).value_or(nullptr);
}

absl::Status Serve(const Flags& flags) {
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  sigprocmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  RaiseOpenFileLimit();

  const auto claim = [](const std::string& folder, mode_t mode, const char* flag) -> absl::StatusOr<Fd> {
    absl::StatusOr<Fd> lock = ClaimFolder(folder, mode);
    if (lock.ok()) return lock;
    return absl::Status(lock.status().code(), absl::StrCat(lock.status().message(), "; choose another with ", flag));
  };
  NDT_ASSIGN_OR_RETURN(const Fd runtime_lock, claim(flags.runtime_dir, 0755, "--runtime-dir"));
  NDT_ASSIGN_OR_RETURN(const Fd state_lock, claim(flags.state_dir, 0700, "--state-dir"));
  umask(0077);

  Host host({.name = flags.host_name,
             .clock_id = HostClockId(),
             .time_namespace_offset_ns = TimeNamespaceOffsetNs(),
             .state_dir = std::filesystem::absolute(flags.state_dir),
             .default_duration_ns = flags.default_duration_ns,
             .automatic = flags.automatic,
             .least_stall_ns = flags.least_stall_ns,
             .disk = flags.disk,
             .write_digests = [&](const auto& part) { return DigestInChild(part, flags.digest_memory_mib); },
             .count_steps = [&](const auto& part) { return CountStepsInChild(part, flags.digest_memory_mib); },
             .log = Log});
  host.Restore();
  const std::unique_ptr<MetricsServer> metrics = StartMetrics(flags.metrics, host);
  const std::unique_ptr<ProbeService> probes = StartProbes(flags.peers);
  NDT_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(host, {.runtime_dir = flags.runtime_dir,
                                                                                  .admin_group = flags.admin_group,
                                                                                  .peers = flags.peers,
                                                                                  .probes = probes.get()}));
  if (flags.peers.listen && !flags.peers.certificates) {
    Log("the peer port has no certificates, so whoever can reach it can act as any user");
  }
  Log("listening in " + flags.runtime_dir);
  ServeUntilSignal(*server, flags.runtime_dir, stop_signals, Log);
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  if (const std::optional<int> exit_code = RunIfWorker(argc, argv)) return *exit_code;
  Flags flags;
  CLI::App app("Collects traces from the GPU jobs on this host.", "ndtraced");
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
  app.add_option("--host-name", flags.host_name, "This host's name in captures (default: the kernel's)");
  app.add_option_function<std::string>(
      "--admin-group", [&](const std::string& name) { flags.admin_group = GroupId(name); },
      "A group whose members, like root, see and control every job");
  app.add_option_function<std::string>(
      "--default-duration",
      [&](const std::string& text) {
        flags.default_duration_ns = Checked("--default-duration", ParseDurationNs(text));
      },
      "When a recording without --duration ends by itself (default 10m)");
  app.add_option("--digest-memory-mib", flags.digest_memory_mib, "The memory for making one recording's digests")
      ->check(CLI::Range(1, 1 << 30))
      ->capture_default_str();
  AddDiskOptions(app, flags.disk);
  AddPeerOptions(app, flags.peers);
  AddMonitoringOptions(app, flags);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    Log(absl::StrCat(error.what(), "; see `ndtraced --help`"));
    return 2;
  }
  const absl::Status status = Serve(flags);
  if (!status.ok()) Log(absl::StrCat(status.message()));
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace ndtrace

int main(int argc, char** argv) { return ndtrace::Main(argc, argv); }
