#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <iostream>
#include <memory>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/duration.h"
#include "base/host_list.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/system.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "cli/commands.h"
#include "cli/examples.h"
#include "cli/inputs.h"

namespace ndtrace {
namespace {

constexpr int kExitFailed = 1;
constexpr int kExitUsage = 2;

// What the chosen subcommand does; its callback sets this while the command line is parsed. The result is the exit
// code. An error is printed and gives exit code 1; wrong usage, which the parser finds, gives 2.
using Command = std::function<absl::StatusOr<int>()>;

// Adds an option whose text `parse` turns into `value`, or into a usage error.
template <typename Value, typename Parse>
CLI::Option* AddParsed(CLI::App& app, const std::string& name, Value& value, Parse parse, const std::string& help) {
  const auto take = [name, &value, parse](const std::string& text) {
    absl::StatusOr<Value> parsed = parse(text);
    if (!parsed.ok()) throw CLI::ValidationError(name, absl::StrCat(parsed.status().message()));
    value = *std::move(parsed);
  };
  return app.add_option_function<std::string>(name, take, help);
}

absl::StatusOr<pb::Level> ParseLevel(const std::string& text) {
  if (text == "kernels") return pb::LEVEL_KERNELS;
  if (text == "full") return pb::LEVEL_FULL;
  return absl::InvalidArgumentError(absl::StrCat("'", text, "' is no level; choose kernels or full"));
}

template <uint32_t kLeast>
absl::StatusOr<uint32_t> ParseStepCount(const std::string& text) {
  uint32_t count = 0;
  if (absl::SimpleAtoi(text, &count) && count >= kLeast && count <= kMaxWindowSteps) return count;
  return absl::InvalidArgumentError(
      absl::StrCat("give a whole number of steps from ", kLeast, " to ", kMaxWindowSteps));
}

absl::StatusOr<uint64_t> ParseRecordingId(const std::string& text) {
  uint64_t id = 0;
  if (absl::SimpleHexAtoi(text, &id) && id != 0) return id;
  return absl::InvalidArgumentError("give the hexadecimal id that `start --json` printed");
}

template <typename Options>
std::vector<std::filesystem::path*> CapturesOf(Options& options) {
  if constexpr (requires { options.capture; }) return {&options.capture};
  if constexpr (std::is_same_v<Options, DiffOptions>) return {&options.before, &options.after};
  return {};
}

// Adds a subcommand that calls `run` with the options that are returned here.
template <typename Options, typename Run>
std::pair<CLI::App&, Options&> AddCommand(CLI::App& app, Command& command, const char* name, const char* help,
                                          Run run) {
  const auto options = std::make_shared<Options>();
  CLI::App& sub = *app.add_subcommand(name, help);
  sub.callback([&command, options, run] {
    const Command bare = [options, run]() -> absl::StatusOr<int> {
      if constexpr (std::is_same_v<decltype(run(*options)), absl::Status>) {
        NDT_RETURN_IF_ERROR(run(*options));
        return 0;
      } else {
        return run(*options);
      }
    };
    command = [options, bare] { return RunOnCaptures(CapturesOf(*options), bare); };
  });
  return {sub, *options};
}

void AddRuntimeDirOption(CLI::App& sub, std::filesystem::path& runtime_dir) {
  runtime_dir = kDefaultRuntimeDir;
  sub.add_option("--runtime-dir", runtime_dir, "Where the daemon's sockets are (default /run/ndtrace)")
      ->envname("NDTRACE_RUNTIME_DIR");
}

void AddDaemonOptions(CLI::App& sub, ControlOptions& options) {
  AddRuntimeDirOption(sub, options.runtime_dir);
  sub.add_flag("--json", options.json, "Print JSON");
  using Hosts = google::protobuf::RepeatedPtrField<std::string>;
  const auto read_hosts = [](const std::string& text) -> absl::StatusOr<Hosts> {
    NDT_ASSIGN_OR_RETURN(const std::vector<std::string> hosts, ReadHosts(text));
    return Hosts(hosts.begin(), hosts.end());
  };
  AddParsed(sub, "--hosts", *options.job.mutable_hosts(), read_hosts,
            "The hosts besides this one: a list such as gpu[01-64], a host file, or a name with many addresses");
}

void AddJobOptions(CLI::App& sub, ControlOptions& options) {
  pb::JobSelector& job = options.job;
  sub.add_option_function<std::string>(
      "--job", [&](const std::string& name) { job.set_name(name); }, "The job's name; not needed if you have one job");
  sub.add_option_function<uint32_t>(
      "--attempt", [&](uint32_t attempt) { job.set_attempt(attempt); }, "An attempt other than the latest");
  sub.add_option_function<uint32_t>(
      "--uid", [&](uint32_t uid) { job.set_uid(uid); }, "The job's owner, if several users have a job of that name");
  AddDaemonOptions(sub, options);
}

void AddRecordingOptions(CLI::App& sub, pb::Level& level, RecordingLength& length) {
  AddParsed(sub, "--level", level, ParseLevel, "kernels (the default), or full, which adds memsets and CUDA API calls")
      ->type_name("kernels|full");
  CLI::Option* duration = AddParsed(sub, "--duration", length.duration_ns, ParseDurationNs,
                                    "End the recording after this long, such as 30s");
  AddParsed(sub, "--steps", length.steps, ParseStepCount<1>, "End the recording after this many whole steps")
      ->excludes(duration);
  AddParsed(sub, "--skip-steps", length.skip_steps, ParseStepCount<0>, "Pass over this many steps first");
}

void AddOutputOption(CLI::App& sub, std::filesystem::path& output) {
  sub.add_option("-o,--output", output, "The capture's folder (default: a new one in the working directory)");
}

absl::StatusOr<std::vector<int>> ParseFetchedRanks(const std::string& text) {
  return text == "all" ? std::vector<int>() : ParseNumberList(text, kMaxRanks);
}

void AddFetchOptions(CLI::App& sub, FetchOptions& options) {
  AddJobOptions(sub, options.control);
  AddOutputOption(sub, options.output);
  AddParsed(sub, "--ranks", options.ranks, ParseFetchedRanks,
            "Bring the kernels of these ranks, such as 0-3,8, or all");
  sub.add_option("--small-job", options.small_job,
                 "Without --ranks, a job with more ranks than this gets the kernels of a sample and the suspects")
      ->check(CLI::Range(1, kMaxRanks))
      ->capture_default_str();
  AddParsed(sub, "--timeout", options.timeout_ns, ParseDurationNs,
            "How long another host's part may take (default 5m)");
}

void AddHistoryCommands(CLI::App& app, Command& command) {
  constexpr int64_t kDay = 86'400 * kSecond;
  auto [history, history_options] = AddCommand<HistoryCommand>(
      app, command, "history", "Say what happened to your jobs, also to those that have ended", RunHistory);
  pb::JobSelector& job = history_options.control.job;
  history.add_option_function<std::string>(
      "--job", [&](const std::string& name) { job.set_name(name); }, "Only this job, in full");
  history.add_option_function<uint32_t>(
      "--attempt", [&](uint32_t attempt) { job.set_attempt(attempt); }, "Only this attempt");
  history.add_option_function<uint32_t>(
      "--uid", [&](uint32_t uid) { job.set_uid(uid); }, "Only this user's jobs");
  AddDaemonOptions(history, history_options.control);
  history_options.since_ns = kDay;
  AddParsed(history, "--since", history_options.since_ns, ParseSince, "How far back to look (default 24h)");

  auto [health, health_options] = AddCommand<HistoryCommand>(
      app, command, "health", "Rank hosts and GPUs by how often they were the culprit", RunHealth);
  AddDaemonOptions(health, health_options.control);
  health_options.since_ns = 7 * kDay;
  AddParsed(health, "--since", health_options.since_ns, ParseSince, "How far back to look (default 7d)");
}

void AddDaemonCommands(CLI::App& app, Command& command, const std::vector<std::string>& job_words) {
  auto [run, run_options] =
      AddCommand<RunOptions>(app, command, "run", "Record a command, with no daemon and no root", RunAndRecord);
  AddOutputOption(run, run_options.output);
  AddRecordingOptions(run, run_options.level, run_options.length);
  run.add_flag("--json", run_options.json, "Print the report, on stderr, as JSON");
  run_options.command = job_words;
  run.footer("The command follows --.");
  run.parse_complete_callback([missing = job_words.empty()] {
    if (missing) throw CLI::ValidationError("run", "give the command to record after --");
  });

  auto [jobs, jobs_options] = AddCommand<JobsOptions>(app, command, "jobs", "List your jobs", RunJobs);
  AddDaemonOptions(jobs, jobs_options.control);
  jobs.add_flag("--all-hosts", jobs_options.all_hosts, "On all the hosts that the daemon knows, not just this one");

  auto [status, status_options] =
      AddCommand<StatusOptions>(app, command, "status", "Show each rank's state, step rate and lag", RunStatus);
  AddJobOptions(status, status_options.control);
  AddParsed(status, "--interval", status_options.interval_ns, ParseDurationNs, "Between updates (default 1s)")
      ->needs(status.add_flag("--watch", status_options.watch, "Keep showing it until the job ends"));

  auto [start, start_options] =
      AddCommand<StartOptions>(app, command, "start", "Begin to record a running job", RunStart);
  AddJobOptions(start, start_options.control);
  AddRecordingOptions(start, start_options.level, start_options.length);
  AddParsed(start, "--keep", start_options.keep_ns, ParseDurationNs,
            "Record without end, and keep only this much of the past, such as 60s")
      ->excludes("--steps", "--skip-steps");
  AddParsed(start, "--every", start_options.every_ns, ParseDurationNs,
            "Record the --steps again this often, such as 5m, and keep the latest 20")
      ->needs("--steps")
      ->excludes("--skip-steps");
  start.add_flag("--detach", start_options.detach,
                 "Detach CUPTI afterwards, where that is safe, so that launches are as quick as before");

  auto [stop, stop_options] =
      AddCommand<FetchOptions>(app, command, "stop", "End the recording, save it and print its report", RunStop);
  AddFetchOptions(stop, stop_options);

  auto [fetch, fetch_options] = AddCommand<FetchOptions>(
      app, command, "fetch", "Save a recording that the daemon holds, without ending it", RunFetch);
  AddFetchOptions(fetch, fetch_options);
  AddParsed(fetch, "--recording", fetch_options.recording, ParseRecordingId, "A recording other than the latest");

  auto [hang, hang_options] =
      AddCommand<HangOptions>(app, command, "hang", "Say whom a stuck job's ranks are waiting for", RunHang);
  AddJobOptions(hang, hang_options.control);
  hang.add_option("-o,--output", hang_options.output, "Also save the evidence in this folder");
  hang.add_flag("--check", hang_options.check, "Exit with 3 if there is a hang, and with 1 if that cannot be told");
  hang.add_option("CAPTURE", hang_options.capture,
                  "Read a folder of `hang -o`, `fetch` or `run`, or Flight Recorder dumps, and ask no daemon")
      ->excludes("--job", "--attempt", "--uid", "--hosts");

  auto [stacks, stacks_options] = AddCommand<StacksOptions>(
      app, command, "stacks", "Show where every thread of a job is now, with like ranks folded together", RunStacks);
  AddJobOptions(stacks, stacks_options.control);
  AddParsed(stacks, "--ranks", stacks_options.ranks, ParseFetchedRanks, "Only these ranks, such as 0-3,8");
  stacks
      .add_option("CAPTURE", stacks_options.capture, "Read a folder of `hang -o`, `fetch` or `run`, and ask no daemon")
      ->excludes("--job", "--attempt", "--uid", "--hosts");

  auto [doctor, doctor_options] = AddCommand<ControlOptions>(
      app, command, "doctor", "Check that jobs started from here can be traced, and say what to fix", RunDoctor);
  AddDaemonOptions(doctor, doctor_options);
}

// Checks the syntax here, so that a slip of the keyboard is a usage error.
absl::StatusOr<std::string> CheckedMesh(const std::string& text) {
  NDT_RETURN_IF_ERROR(ParseMesh(text).status());
  return text;
}

absl::StatusOr<std::vector<int>> ParseSteps(const std::string& text) {
  NDT_ASSIGN_OR_RETURN(std::vector<int> steps, ParseNumberList(text, kMaxExportStep));
  if (steps.empty()) return absl::InvalidArgumentError("give steps such as 2-4");
  return steps;
}

void AddTimelineOptions(CLI::App& sub, std::filesystem::path& capture, TimelineOptions& options) {
  sub.add_option("capture", capture, "The capture's folder, an archive of it, or whatever `import` reads")->required();
  AddParsed(sub, "--mesh", options.mesh, CheckedMesh, "The job's axes, slowest-varying first, such as pp=2,dp=4,tp=8");
  sub.add_option_function<uint32_t>(
      "--attempt", [&](uint32_t attempt) { options.attempt = attempt; },
      "The launcher's restart count, if not the last");
  sub.add_flag("--ignore-ranges", options.ignore_ranges, "Infer steps and phases although NVTX ranges name them");
  sub.add_flag_callback(
      "--raw-clocks", [&] { options.correct_clocks = false; }, "Leave each rank on its own clock");
}

void AddCaptureCommands(CLI::App& app, Command& command) {
  auto [report, report_options] =
      AddCommand<ReportOptions>(app, command, "report", "Say where a capture's time goes", RunReport);
  AddTimelineOptions(report, report_options.capture, report_options.timeline);
  report.get_option("capture")->each(
      [&given = report_options.given_capture](const std::string& text) { given = text; });
  report.add_flag("--full", report_options.full, "Print all findings and tables, not just an overview of 40 lines");
  report.add_flag("--json", report_options.json, "Print JSON");
  report.add_option("--html", report_options.html, "Also write the report as one offline page")->type_name("FILE");
  AddParsed(report, "--steps", report_options.timeline.steps, ParseSteps,
            "Only these steps, counted from 0, such as 2-4");
  report.add_flag("--check", report_options.check,
                  "Exit with 3 if there is a finding, and with 1 if that cannot be told");

  auto [diff, diff_options] = AddCommand<DiffOptions>(app, command, "diff", "Compare two captures", RunDiff);
  diff.add_option("BEFORE", diff_options.before, "The first capture's folder")->required();
  diff.add_option("AFTER", diff_options.after, "The second's")->required();
  diff.add_flag("--json", diff_options.json, "Print JSON");
  diff.add_option("--html", diff_options.html, "Also write one offline page with both side by side")->type_name("FILE");
  AddParsed(diff, "--fail-above", diff_options.fail_above, ParsePercentage,
            "Exit with 3 if step time rose by more than this, such as 3%, and with 1 if that cannot be told");
}

void AddExportCommand(CLI::App& app, Command& command) {
  auto [sub, options] = AddCommand<ExportCommand>(app, command, "export",
                                                  "Write a timeline for Perfetto, or tables as Parquet", RunExport);
  ExportOptions& output = options.output;
  AddTimelineOptions(sub, options.capture, options.timeline);
  sub.add_option("-o,--output", output.path, "The file, or for Parquet the folder")->required();
  AddParsed(sub, "--format", options.format, ParseExportFormat, "By default, as the file's extension says")
      ->type_name("perfetto|json|parquet");
  AddParsed(sub, "--view", output.view, ParseView, "Order and group ranks along this axis")
      ->type_name("pp|dp|cp|tp|ep");
  sub.add_option("--ranks", output.ranks, "Only these ranks, such as 0-7, dp=0 or pp=0-1,tp=0, or all");
  AddParsed(sub, "--steps", output.steps, ParseSteps, "Only these steps, counted from 0, such as 2-4");
  AddParsed(sub, "--max-size", output.max_bytes, ParseMaxSize,
            "Leave out detail to stay within this size, or none (default 64M; 128M for JSON)");
  CLI::Option* host = sub.add_option("--host", options.host, "Parquet: only this host's part");
  sub.add_flag("--local", options.local, "Parquet: only this node's part, with the kernels that its daemon holds")
      ->excludes(host);
  AddRuntimeDirOption(sub, options.runtime_dir);
  sub.add_flag("--json", options.json, "Print JSON");
  sub.parse_complete_callback([&chosen = options] {
    const absl::Status status = CheckExportOptions(chosen);
    if (!status.ok()) throw CLI::ValidationError("export", absl::StrCat(status.message()));
  });
}

void AddSqlCommand(CLI::App& app, Command& command) {
  auto [sub, options] = AddCommand<SqlOptions>(app, command, "sql", "Query a capture or a Parquet export", RunSql);
  AddTimelineOptions(sub, options.capture, options.timeline);
  sub.add_option("query", options.query, "In DuckDB's SQL, or - to read it from the input")->required();
  sub.add_option("--ranks", options.ranks, "Read only these ranks, such as 0-7 or dp=0, or all");
  CLI::Option* json = sub.add_flag("--json", options.json, "Print JSON");
  sub.add_flag("--csv", options.csv, "Print CSV, with a ' before text that a spreadsheet would take for a formula")
      ->excludes(json);
  sub.footer(
      "The tables are ranks, steps, phases, operations, kernels, ranges and stacks. `DESCRIBE steps` lists one's "
      "columns.");
}

void AddImportCommand(CLI::App& app, Command& command) {
  auto [sub, options] =
      AddCommand<ImportOptions>(app, command, "import", "Make a capture of other tools' traces or dumps", RunImport);
  sub.add_option("FILE_OR_DIR", options.inputs, "The files of one job: plain, gzipped or in an archive")->required();
  sub.add_option("-o,--output", options.output, "The capture's folder")->required();
  sub.add_flag("--json", options.json, "Print JSON");
}

void AddExamples(CLI::App& app) {
  const auto add = [](CLI::App& to, std::string_view name) {
    std::string footer = to.get_footer().empty() ? "Examples:" : to.get_footer() + "\n\nExamples:";
    for (const Example& example : kExamples) {
      if (example.help_of == name)
        absl::StrAppend(&footer, "\n  # ", example.purpose, "\n  ndtrace-cli ", example.words);
    }
    to.footer(footer);
  };
  add(app, "");
  for (CLI::App* sub : app.get_subcommands(nullptr)) add(*sub, sub->get_name());
}

int Fail(std::string_view message, int exit_code) {
  PrintMessage("ndtrace-cli", message);
  return exit_code;
}

int Main(int argc, char** argv) {
  CLI::App app("Traces distributed GPU jobs, with no change to their code.", "ndtrace-cli");
  app.set_version_flag("--version", "ndtrace-cli " NDTRACE_VERSION);
  app.require_subcommand(0, 1);
  Command command;
  // The command of `run` is kept from CLI11, which would split a word such as "[a,b]" into a list.
  std::vector<std::string> job_words;
  if (char** mark = std::find(argv, argv + argc, std::string_view("--"));
      mark != argv + argc && argv[1] == std::string_view("run")) {
    job_words.assign(mark + 1, argv + argc);
    argc = mark - argv;
  }
  AddDaemonCommands(app, command, job_words);
  AddHistoryCommands(app, command);
  AddCaptureCommands(app, command);
  AddExportCommand(app, command);
  AddSqlCommand(app, command);
  AddImportCommand(app, command);
  AddExamples(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    const std::string chosen = app.get_subcommands().empty() ? "" : app.get_subcommands().front()->get_name() + " ";
    return Fail(absl::StrCat(error.what(), "; see `ndtrace-cli ", chosen, "--help`"), kExitUsage);
  }
  if (!command) {
    std::cerr << app.help();
    return kExitUsage;
  }
  const absl::StatusOr<int> exit_code = command();
  if (!exit_code.ok()) return Fail(absl::StrCat(exit_code.status().message()), kExitFailed);
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) return Fail("cannot write the output", kExitFailed);
  return *exit_code;
}

}  // namespace
}  // namespace ndtrace

int main(int argc, char** argv) {
  try {
    return ndtrace::Main(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("ndtrace-cli: out of memory; see `ulimit -v`, or use a larger machine\n", stderr);
    return ndtrace::kExitFailed;
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::resource_unavailable_try_again) throw;
    std::fputs("ndtrace-cli: out of memory or threads; see `ulimit -v` and `ulimit -u`\n", stderr);
    return ndtrace::kExitFailed;
  }
}
