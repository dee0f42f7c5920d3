/* eslint-env browser */
/* global data, section, View, Capture, Timeline, verdictSection, heatSection, stepsSection, breakdownSection,
   qualitySection, diffSections */

const reportSections = (capture, timeline) => [
  section("verdict", "", verdictSection(capture)),
  section("heat", "Ranks", heatSection(capture)),
  section("steps", "Steps", stepsSection(capture)),
  section("timeline", "Timeline", timeline.section()),
  section("breakdown", "Where the time goes", breakdownSection(capture)),
  section("quality", "Data quality", qualitySection(capture)),
];

const captures = data.captures.map((report, index) => new Capture(report, data.diff ? ["before", "after"][index] : ""));
const firstSteps = captures.map((capture) => capture.stepFor(capture.report.findings[0]));
const commonWindow = data.diff ? Math.max(...firstSteps.map((step) => (step ? step.end - step.start : 0))) : 0;
const timelines = captures.map((capture) => new Timeline(capture, commonWindow));
const sections = data.diff ? diffSections(data.diff, captures, timelines) : reportSections(captures[0], timelines[0]);

const job = [...new Set(captures.map(({ report }) => report.job))].join(" and ");
document.title = `ndtrace: ${job}`;
document.getElementById("job").append(job);
document.body.classList.toggle("comparing", Boolean(data.diff));
document.querySelector("main").append(...sections);
for (const each of sections) {
  const title = each.querySelector("h2")?.textContent || "Verdict";
  document.querySelector("nav").append(new View("").link("a", { at: each.id }, title));
}
View.start();
// For the browser's console, and for the tests.
Object.assign(window, { ndtrace: { timelines } });
