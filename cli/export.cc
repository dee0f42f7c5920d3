#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/commands.h"

namespace ndtrace {
namespace {

// By FileFormat.
constexpr const char* kExportFormatNames[] = {"perfetto", "json", "parquet"};

FileFormat FormatOf(const ExportCommand& command) {
  if (command.format) return *command.format;
  const std::string extension = absl::AsciiStrToLower(command.output.path.extension().string());
  return ParseExportFormat(std::string(absl::StripPrefix(extension, "."))).value_or(FileFormat::kPerfetto);
}

void PrintExport(const ExportOptions& options, const ExportResult& result, bool json) {
  const std::string path = Printable(options.path.string());
  if (json) {
    const nlohmann::ordered_json document = {{"path", path},
                                             {"format", kExportFormatNames[static_cast<int>(options.format)]},
                                             {"bytes", result.bytes},
                                             {"slices", result.slices},
                                             {"ranks", result.ranks},
                                             {"steps", result.steps},
                                             {"left_out", result.left_out},
                                             {"notes", result.notes}};
    std::cout << document.dump(2) << "\n";
    return;
  }
  std::cout << "Wrote " << path << ": " << Plural(result.ranks.size(), "rank") << ", "
            << Plural(result.steps.size(), "step") << ", " << Plural(result.slices, "slice") << ", "
            << FormatBytes(result.bytes) << ". Open it at https://ui.perfetto.dev\n";
  for (const std::string& note : result.notes) std::cout << "Note: " << note << "\n";
}

}  // namespace

absl::StatusOr<FileFormat> ParseExportFormat(const std::string& text) {
  const auto* name = std::find(std::begin(kExportFormatNames), std::end(kExportFormatNames), text);
  if (name != std::end(kExportFormatNames)) return static_cast<FileFormat>(name - kExportFormatNames);
  return absl::InvalidArgumentError(absl::StrCat("'", text, "' is no format; choose perfetto, json or parquet"));
}

absl::StatusOr<Axis> ParseView(const std::string& text) {
  const Axis axis = ParseAxis(text).value_or(kNoAxis);
  if (axis != kNoAxis) return axis;
  return absl::InvalidArgumentError(absl::StrCat("'", text, "' is no view; choose pp, dp, cp, tp or ep"));
}

absl::StatusOr<uint64_t> ParseMaxSize(const std::string& text) {
  if (text == "none") return std::numeric_limits<uint64_t>::max();
  const std::string lower = absl::AsciiStrToLower(text);
  absl::string_view number = lower;
  if (!absl::ConsumeSuffix(&number, "ib")) absl::ConsumeSuffix(&number, "b");
  const size_t unit = number.empty() ? std::string_view::npos : std::string_view("kmgt").find(number.back());
  if (unit != std::string_view::npos) number.remove_suffix(1);
  double bytes = 0;
  if (absl::SimpleAtod(number, &bytes) && unit != std::string_view::npos) bytes *= std::pow(1024, unit + 1);
  if (bytes >= 1 && bytes < 0x1p63) return static_cast<uint64_t>(bytes);
  return absl::InvalidArgumentError(absl::StrCat("'", text, "' is no size; write it like 500M or 2G, or none"));
}

absl::Status CheckExportOptions(const ExportCommand& command) {
  const ExportOptions& output = command.output;
  if (FormatOf(command) != FileFormat::kParquet) {
    if (command.host.empty() && !command.local) return absl::OkStatus();
    return absl::InvalidArgumentError("--host and --local go with --format parquet; for a trace, choose with --ranks");
  }
  if (output.view == kNoAxis && (output.ranks.empty() || output.ranks == "all") && output.steps.empty() &&
      !output.max_bytes) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      "Parquet tables hold whole hosts, so leave out --view, --ranks, --steps and --max-size, and choose with --host");
}

absl::Status RunExport(const ExportCommand& command) {
  if (FormatOf(command) == FileFormat::kParquet) return RunParquetExport(command);
  ExportOptions options = command.output;
  options.format = static_cast<ExportFormat>(FormatOf(command));
  const bool on_terminal = isatty(STDERR_FILENO) != 0;
  if (on_terminal) {
    options.progress = [](size_t done, size_t ranks) {
      std::fprintf(stderr, "\r\033[KExporting rank %zu of %zu", done + 1, ranks);
    };
  }
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file sizes then fails the write, which is reported and cleaned up.
  NDT_ASSIGN_OR_RETURN(const Timeline timeline, Timeline::Open(command.capture, command.timeline));
  const absl::StatusOr<ExportResult> result = Export(timeline, options);
  if (on_terminal) std::fputs("\r\033[K", stderr);
  if (result.ok()) PrintExport(options, *result, command.json);
  return result.status();
}

}  // namespace ndtrace
