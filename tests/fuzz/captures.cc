#include "tests/fuzz/captures.h"

#include <fstream>
#include <sstream>

#include "base/text.h"
#include "daemon/output/export/export.h"
#include "daemon/output/page/html.h"
#include "daemon/output/render.h"
#include "daemon/output/sentences.h"
#include "simdjson.h"
#include "tests/sim/recording.h"

namespace ndtrace::fuzz {
namespace {

void RequireJson(const std::string& text) {
  static simdjson::dom::parser& parser = *new simdjson::dom::parser();
  Require(parser.parse(text).error() == simdjson::SUCCESS, "an output is not valid JSON");
}

void RequirePrintable(const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    Require(Printable(line) == line, "a line of text can steer a terminal: " + Printable(line));
  }
}

void CheckExport(const Timeline& timeline, ExportFormat format, const fs::path& path) {
  const absl::Status status = Export(timeline, {.path = path, .format = format}).status();
  NoteOutcome(status);
  if (!status.ok() || format != ExportFormat::kJson) return;
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  RequireJson(text.str());
}

}  // namespace

std::vector<fs::path> SimulateCaptures(const fs::path& folder) {
  std::vector<sim::Config> configs = {
      {.layout = {.dp = 2}, .steps = 2},
      {.layout = {.dp = 2, .barrier = true}, .fault = {sim::Fault::kLostOverlap}, .steps = 3, .ranges = true},
      {.layout = {.pp = 2, .microbatches = 2}, .steps = 3, .ranks_per_host = 1, .clock_offset_ns = kSecond},
      {.layout = {.dp = 3},
       .fault = {sim::Fault::kSlowGpu, 1, 0.8},
       .steps = 5,
       .ranks_per_host = 1,
       .clock_drift_ppm = 9},
      {.layout = {.pp = 2, .tp = 2, .tied_embeddings = true}, .steps = 2},
      {.layout = {.dp = 2, .tp = 2, .microbatches = 1}, .steps = 3, .ranks_per_host = 2},
      {.layout = {.dp = 2, .ep = 2, .sharding = sim::Sharding::kFsdp}, .steps = 2},
      {.layout = {.dp = 2, .named_optimizer = false}, .steps = 4, .missing_ranks = {0}, .plugin = false}};
  std::vector<fs::path> captures;
  for (sim::Config& config : configs) {
    config.layout.layers = config.ranks_per_host == 2 ? 12 : 1;  // Enough to be worth a summary.
    config.layout.kernels_per_layer = 2;
    const absl::StatusOr<sim::Job> job = sim::Job::Run(config);
    RequireOk(job.status());
    captures.push_back(folder / std::to_string(captures.size()));
    RequireOk(sim::WriteCapture(*job, captures.back(), sim::Detail::kSegments));
  }
  return captures;
}

Fields BlocksOf(const fs::path& file) {
  const BlockReader reader = BlockReader::Open(file).value();
  Fields blocks;
  for (const Block& block : reader.blocks()) {
    RawMessage message;
    RequireOk(reader.Read(block, message));
    blocks.push_back(Field::Bytes(block.type, message.SerializeAsString()));
  }
  return blocks;
}

void CheckOutputs(const Timeline& timeline, Extra extra, const fs::path& folder) {
  for (const std::string& warning : timeline.warnings) NoteOutcome(warning);
  for (const Rank& rank : timeline.ranks) {
    for (const Account& account : rank.accounts) {
      Require(account.produced == account.stored + account.aged_out + account.lost(), "an account does not add up");
    }
  }
  const absl::StatusOr<Report> report = Analyse(timeline);
  // A timeline opens without most of its rows, so damage among them shows only now.
  if (absl::IsDataLoss(report.status())) return NoteOutcome(report.status());
  RequireOk(report.status());
  for (const std::string& sentence : VerdictSentences(timeline, *report)) NoteOutcome(sentence);
  RequirePrintable(RenderText(timeline, *report));
  RequirePrintable(RenderText(timeline, *report, {.full = false, .columns = 80, .capture = "capture"}));
  RequireJson(RenderJson(timeline, *report, ""));
  if (extra == Extra::kPage) NoteOutcome(RenderHtml(timeline, *report).status());
  if (extra == Extra::kPerfetto) CheckExport(timeline, ExportFormat::kPerfetto, folder / "export");
  if (extra == Extra::kChromeJson) CheckExport(timeline, ExportFormat::kJson, folder / "export");
}

}  // namespace ndtrace::fuzz
