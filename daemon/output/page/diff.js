/* eslint-env browser */
/* global element, duration, share, COSTS, totalOf, usedCosts, bar, costBar, legend, table, block, section, note,
   bullets, longName, verdictSection, stepsSection, chartTop */
/* exported diffSections */

const SIDES = ["Before", "After"];

/** `name` gives a change's first cell. */
function changeTable(heading, changes, name) {
  const most = Math.max(...changes.map(({ before_ns: before, after_ns: after }) => Math.abs(after - before)), 1);
  const row = (change) => {
    const growth = change.after_ns - change.before_ns;
    const text = growth === 0 ? "–" : `${growth > 0 ? "+" : "−"}${duration(Math.abs(growth))}`;
    const size = bar([[growth > 0 ? "throttled" : "backward", Math.abs(growth)]], most);
    return [name(change), size, duration(change.before_ns), duration(change.after_ns), text];
  };
  const used = changes.filter((change) => change.before_ns + change.after_ns > 0);
  return used.length > 0 && table([heading, "=", "before", "after", "change"], used.map(row));
}

/** Both sides' charts and timelines have one scale. */
function diffSections(diff, captures, timelines) {
  const sides = (make) => {
    const side = (capture, index) => {
      const { job } = capture.report;
      return element("div", {}, element("h3", {}, SIDES[index], job && `: ${job}`), make(capture, index));
    };
    return element("div.sides", {}, captures.map(side));
  };
  const times = captures.map(({ report }) => report.breakdown.time),
    whole = Math.max(...times.map(totalOf));
  const top = Math.max(...captures.map(chartTop));
  const setting = ({ name, before, after }) => [name, before || "(not set)", after || "(not set)"];
  const mean = (time, index) => [SIDES[index], costBar(time, whole), duration(totalOf(time))];
  return [
    section(
      "verdict",
      "",
      element("h1", {}, diff.summary),
      diff.warnings.length > 0 && element("div.warnings", {}, bullets(diff.warnings)),
      table(["<", "=", "on the mean GPU"], times.map(mean)),
      legend(usedCosts(times)),
      diff.settings.length > 0 &&
        block("Settings that differ", table(["<name", "<before", "<after"], diff.settings.map(setting))),
    ),
    section("findings", "Findings", sides(verdictSection)),
    section(
      "steps",
      "Steps",
      sides((capture) => stepsSection(capture, top, 6)),
    ),
    section(
      "timeline",
      "Timeline",
      sides((capture, i) => element("div", { id: capture.timelineId }, timelines[i].section())),
    ),
    section(
      "changes",
      "Changes",
      changeTable("<cost", diff.costs, ({ key }) => COSTS.find((cost) => cost.key === key).name),
      note(`The overlap is ${share(diff.overlap_ratio.before)} before, and ${share(diff.overlap_ratio.after)} after.`),
      block(
        "Phases",
        changeTable("<phase", diff.phases, ({ name }) => name),
      ),
      block(
        "Kernels",
        changeTable("=kernel", diff.kernels, ({ name }) => longName(name)),
      ),
    ),
  ];
}
