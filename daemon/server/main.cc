#include <grp.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "daemon/server/duration.h"
#include "daemon/server/host.h"
#include "daemon/server/server.h"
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

absl::Status Serve(const Flags& flags) {
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  sigprocmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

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
             .write_digests = [&](const auto& part) { return DigestInChild(part, flags.digest_memory_mib); },
             .count_steps = [&](const auto& part) { return CountStepsInChild(part, flags.digest_memory_mib); },
             .log = Log});
  host.Restore();
  NDT_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server,
                       Server::Start(host, {.runtime_dir = flags.runtime_dir, .admin_group = flags.admin_group}));
  Log("listening in " + flags.runtime_dir);
  int received = 0;
  sigwait(&stop_signals, &received);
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
  app.add_option("--host-name", flags.host_name, "This host's name in captures")->capture_default_str();
  app.add_option_function<std::string>(
      "--admin-group", [&](const std::string& name) { flags.admin_group = GroupId(name); },
      "A group whose members, like root, see and control every job");
  app.add_option_function<std::string>(
      "--default-duration",
      [&](const std::string& text) {
        const absl::StatusOr<int64_t> ns = ParseDurationNs(text);
        if (!ns.ok()) throw CLI::ValidationError("--default-duration", absl::StrCat(ns.status().message()));
        flags.default_duration_ns = *ns;
      },
      "When a recording without --duration ends by itself (default 10m)");
  app.add_option("--digest-memory-mib", flags.digest_memory_mib, "The memory for making one recording's digests")
      ->check(CLI::Range(1, 1 << 30))
      ->capture_default_str();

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
