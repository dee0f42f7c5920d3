#include "daemon/import/import.h"

#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "base/text.h"
#include "cli/commands.h"
#include "daemon/digest/digest_file.h"

namespace ndtrace {
namespace {

void PrintImportJson(const ImportSummary& summary, const std::string& output) {
  using Json = nlohmann::ordered_json;
  Json json = {{"capture", output},
               {"source", summary.source},
               {"ranks", Json::array()},
               {"passed_over", Json::array()},
               {"notes", summary.notes}};
  for (const ImportSummary::Rank& rank : summary.ranks) {
    json["ranks"].push_back({{"rank", rank.rank},
                             {"host", Printable(rank.host)},
                             {"file", Printable(rank.file.string())},
                             {"kernels", rank.kernels},
                             {"operations", rank.operations}});
  }
  for (const auto& [file, reason] : summary.passed_over) {
    json["passed_over"].push_back({{"file", Printable(file.string())}, {"reason", reason}});
  }
  std::cout << json.dump(2, ' ', false, Json::error_handler_t::replace) << "\n";
}

void PrintImportText(const ImportSummary& summary, const std::string& output) {
  constexpr size_t kListedFiles = 10;
  std::vector<int> ranks;
  uint64_t kernels = 0;
  for (const ImportSummary::Rank& rank : summary.ranks) {
    ranks.push_back(rank.rank);
    kernels += rank.kernels;
  }
  std::cout << "Imported " << Plural(ranks.size(), "rank") << " (" << FormatNumberList(ranks) << ")"
            << (summary.of_dumps ? "" : " with " + Plural(kernels, "kernel")) << " from " << summary.source << " into "
            << Printable(output) << "\n";
  const auto& passed_over = summary.passed_over;
  for (size_t i = 0; i < std::min(passed_over.size(), kListedFiles); ++i) {
    std::cout << "note: passed over " << Printable(passed_over[i].file.string()) << ", which "
              << Printable(passed_over[i].reason) << "\n";
  }
  if (passed_over.size() > kListedFiles) {
    std::cout << "note: passed over " << Plural(passed_over.size() - kListedFiles, "more file")
              << "; --json lists all\n";
  }
  for (const std::string& note : summary.notes) std::cout << "note: " << note << "\n";
  std::cout << "Next: ndtrace-cli " << (summary.of_dumps ? "hang " : "report ") << Printable(output) << "\n";
}

}  // namespace

absl::Status RunImport(const ImportOptions& options) {
  if (options.output.empty()) return absl::InvalidArgumentError("give -o the name of a folder");
  const std::vector<std::filesystem::path> inputs(options.inputs.begin(), options.inputs.end());
  const bool on_terminal = isatty(STDERR_FILENO) != 0;
  const absl::StatusOr<ImportSummary> summary = ImportTraces(
      inputs, options.output,
      [&](size_t read, size_t files) {
        if (on_terminal) std::fprintf(stderr, "\rRead %zu of %zu files", read, files);
      },
      WriteDigests);
  if (on_terminal) std::fputs("\r\033[K", stderr);
  NDT_RETURN_IF_ERROR(summary.status());
  (options.json ? PrintImportJson : PrintImportText)(*summary, options.output);
  return absl::OkStatus();
}

}  // namespace ndtrace
