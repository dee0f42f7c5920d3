#include "daemon/output/overview.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "daemon/output/costs.h"
#include "daemon/output/next_action.h"
#include "daemon/output/sentences.h"
#include "daemon/output/stacks_render.h"

namespace ndtrace {
namespace {

constexpr size_t kMostLines = 40;
constexpr int kBarColumns = 30;

// How many of each kind of item are shown.
struct Allowance {
  size_t findings, findings_in_full, evidence, sentences, warnings, not_checked;
};
constexpr size_t kAll = SIZE_MAX;
// The first that fits is taken.
constexpr Allowance kAllowances[] = {{kAll, kAll, kAll, kAll, kAll, kAll},
                                     {kAll, kAll, 2, kAll, 4, 2},
                                     {kAll, kAll, 1, 3, 3, 0},
                                     {kAll, kAll, 0, 2, 2, 0},
                                     {5, 2, 0, 2, 1, 0},
                                     {3, 1, 0, 1, 1, 0},
                                     {1, 1, 0, 1, 0, 0}};

// Select Graphic Rendition codes.
constexpr char kPlain[] = "", kBold[] = "1", kFaint[] = "2", kAlarm[] = "1;31", kAllClear[] = "1;32", kDoubt[] = "33",
               kCommand[] = "36";

size_t ColumnsOf(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

// Collects printable lines, and counts the rows that they take on the terminal.
class Lines {
 public:
  explicit Lines(const TextOptions& options) : options_(options) {}

  // Wraps `text` between words, under its own beginning.
  void Paragraph(const std::string& lead, const std::string& text, const char* style = kPlain) {
    std::string row, margin = lead;
    for (const absl::string_view word : absl::StrSplit(Printable(text), ' ')) {
      if (options_.columns != 0 && !row.empty() && ColumnsOf(absl::StrCat(margin, row, word)) > options_.columns) {
        row.pop_back();
        Row(std::exchange(margin, std::string(lead.size(), ' ')), std::exchange(row, ""), style);
      }
      absl::StrAppend(&row, word, " ");
    }
    row.pop_back();
    Row(margin, row, style);
  }

  // All three pieces are printable. They are not wrapped, so that a command can be copied.
  void Row(const std::string& before, const std::string& styled, const char* style, const std::string& after = "") {
    const bool coloured = options_.colour && *style != '\0';
    absl::StrAppend(&text_, before, coloured ? absl::StrCat("\x1b[", style, "m", styled, "\x1b[0m") : styled, after,
                    "\n");
    const size_t columns = ColumnsOf(before + styled + after);
    rows_ += options_.columns == 0 || columns == 0 ? 1 : 1 + (columns - 1) / options_.columns;
  }

  void Heading(const std::string& title) {
    Row("", "", kPlain);
    Paragraph("", title, kBold);
  }

  bool has_room_for(size_t columns) const { return options_.columns == 0 || columns <= options_.columns; }
  size_t rows() const { return rows_; }
  std::string Finish() && { return std::move(text_); }

 private:
  const TextOptions& options_;
  std::string text_;
  size_t rows_ = 0;
};

template <typename Item>
std::span<const Item> FirstOf(const std::vector<Item>& items, size_t count) {
  return std::span(items).first(std::min(count, items.size()));
}

void AddVerdict(const Timeline& timeline, const Report& report, const Allowance& allowed, Lines& lines) {
  const Verdict::Outcome outcome = report.verdict.outcome;
  const char* style = outcome == Verdict::kFault ? kAlarm : outcome == Verdict::kNoStraggler ? kAllClear : kDoubt;
  const std::vector<std::string> sentences = VerdictSentences(timeline, report);
  for (const std::string& sentence : FirstOf(sentences, allowed.sentences))
    lines.Paragraph("", sentence, std::exchange(style, kPlain));
}

void AddFindingsToOverview(const Timeline& timeline, const Report& report, const Allowance& allowed, bool full,
                           Lines& lines) {
  if (!report.findings.empty()) lines.Heading("Findings");
  size_t number = 0;
  for (const Finding& finding : FirstOf(report.findings, allowed.findings)) {
    ++number;
    lines.Paragraph(absl::StrCat("  ", number, ". "), FindingTitle(finding), number == 1 ? kAlarm : kDoubt);
    // The verdict has already told the first.
    if (number > 1) lines.Paragraph("     What:  ", FaultSentence(timeline, finding));
    if (number > allowed.findings_in_full) continue;
    const std::vector<std::string> evidence = EvidenceLines(timeline, report, finding);
    for (const std::string& line : FirstOf(evidence, allowed.evidence))
      lines.Paragraph(&line == evidence.data() ? "     Seen:  " : "            ", line);
    lines.Paragraph("     Cause: ", finding.cause.empty() ? "unknown" : std::string(finding.cause));
    if (!finding.stack.empty()) lines.Paragraph("     Code:  ", finding.code.Describe(), kBold);
    for (const absl::string_view frame :
         absl::StrSplit(full ? StackText(finding.stack, "") : "", '\n', absl::SkipEmpty()))
      lines.Row("              ", std::string(frame), kPlain);
    lines.Paragraph("     Next:  ", NextAction(finding));
  }
  if (number < report.findings.size())
    lines.Paragraph("  ", absl::StrCat("--full has ", report.findings.size() - number, " more."));
}

void AddCostBars(const Timeline& timeline, const Report& report, Lines& lines) {
  const double whole_ns = report.time.total();
  if (whole_ns <= 0) return;
  const std::string job = absl::StrCat(Plural(timeline.ranks.size(), "rank"), ", ", timeline.mesh.ToString());
  lines.Heading(
      report.steady.steps.empty()
          ? absl::StrCat("Where the recording's ", FormatDuration(std::llround(whole_ns)), " go (", job, ")")
          : absl::StrCat("Where the mean step's ", FormatDuration(std::llround(whole_ns)), " go (",
                         Plural(report.steady.steps.size(), "step"),
                         timeline.options.steps.empty() ? "" : " of " + FormatNumberList(timeline.options.steps), ", ",
                         job, ")"));
  for (const CostName& cost : kCostNames) {
    const double ns = cost.of(report.time), share = std::clamp(ns / whole_ns, 0.0, 1.0);
    if (share < 0.0005) continue;
    const std::string figures = absl::StrFormat("  %-13s %8s %5s  ", std::string(cost.name),
                                                FormatDuration(std::llround(ns)), FormatShare(share));
    const int blocks = static_cast<int>(std::lround(share * kBarColumns));
    std::string bar;
    for (int block = 0; block < blocks; ++block) bar += "\u2588";
    const std::string meaning = std::string(kBarColumns + 1 - blocks, ' ') + std::string(cost.meaning);
    lines.Row(figures, bar, &cost == kCostNames.data() ? kCommand : kDoubt,
              lines.has_room_for(figures.size() + kBarColumns + 43) ? meaning : "");
  }
  for (const std::string& sentence : InterludeSentences(report)) lines.Paragraph("  ", sentence);
}

void AddList(const std::string& title, const std::vector<std::string>& sentences, size_t count, const char* style,
             Lines& lines) {
  if (sentences.empty()) return;
  lines.Heading(count >= sentences.size() ? title : absl::StrCat(title, " (--full has all ", sentences.size(), ")"));
  for (const std::string& sentence : FirstOf(sentences, count)) lines.Paragraph("  ", sentence, style);
}

void AddCommands(const Timeline& timeline, const Report& report, const std::string& capture, Lines& lines) {
  const TimelineOptions& options = timeline.options;
  std::string words = ShellWord(capture.starts_with('-') ? "./" + capture : capture);
  if (!options.mesh.empty()) words += " --mesh " + ShellWord(options.mesh);
  if (options.attempt) absl::StrAppend(&words, " --attempt ", *options.attempt);
  if (options.ignore_ranges) words += " --ignore-ranges";
  if (!options.correct_clocks) words += " --raw-clocks";
  if (!options.steps.empty()) words += " --steps " + FormatNumberList(options.steps);
  const bool one_step = options.steps.empty() && !report.findings.empty() && !report.findings[0].steps.empty();
  lines.Heading("To go deeper");
  for (const std::string& command :
       {"report " + words + " --full", "report " + words + " --html report.html",
        absl::StrCat("export ", words, one_step ? absl::StrCat(" --steps ", report.findings[0].steps.front()) : "",
                     " -o timeline.pftrace")}) {
    lines.Row("  ", "ndtrace-cli " + command, kCommand);
  }
}

}  // namespace

std::string RenderOverview(const Timeline& timeline, const Report& report, const TextOptions& options) {
  const std::vector<std::string> warnings = WarningSentences(timeline, report),
                                 not_checked = NotCheckedSentences(report);
  for (const Allowance* allowed = kAllowances;; ++allowed) {
    Lines lines(options);
    AddVerdict(timeline, report, *allowed, lines);
    AddFindingsToOverview(timeline, report, *allowed, options.full, lines);
    AddCostBars(timeline, report, lines);
    AddList("Warnings", warnings, allowed->warnings, kDoubt, lines);
    AddList("Not checked", not_checked, allowed->not_checked, kFaint, lines);
    if (!options.full) AddCommands(timeline, report, options.capture, lines);
    if (options.full || lines.rows() <= kMostLines || allowed + 1 == std::end(kAllowances))
      return std::move(lines).Finish();
  }
}

}  // namespace ndtrace
