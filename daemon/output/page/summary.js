/* eslint-env browser */
/* global report, element, duration, plural, COSTS, costBar, costCells, legend, table, note, facts, roam */
/* exported verdictSection, qualitySection, stepsSection */

const bullets = (lines) =>
  lines.length > 0 &&
  element(
    "ul",
    {},
    lines.map((line) => element("li", {}, line)),
  );
const alarmIf = (bad, text) => (bad ? element("span.alarm", {}, `! ${text}`) : text);

function verdictSection() {
  const { steps, what_if: whatIf, mesh } = report;
  const [headline, ...rest] = report.verdict;
  const finding = ({ kind, summary, evidence, cause, next }) => {
    const said = headline.toLowerCase().includes(summary.toLowerCase());
    const title = element("h3", {}, element("code", {}, `▲ ${kind}`), said ? "Evidence" : summary);
    const advice = `${cause ? `Cause: ${cause}. ` : ""}Next: ${next}`;
    return element("div.finding", {}, title, bullets(evidence), element("p", {}, advice));
  };
  const kinds = Object.entries(steps.kinds);
  const times = ([kind, own]) => {
    const name = kinds.length > 1 ? kind : "step";
    return [
      [`Median ${name}`, duration(own.median_ns)],
      [`Mean ${name}`, duration(own.mean_ns)],
      [`p99 ${name}`, duration(own.p99_ns)],
    ];
  };
  return [
    element("h1", {}, headline),
    rest.map((sentence) => element("p", {}, sentence)),
    report.findings.map(finding),
    facts([
      ...kinds.flatMap(times),
      steps.count === 0 && ["Recording", duration(report.breakdown.duration_ns)],
      whatIf.ideal_ns !== null && report.ranks.length > 1 && ["With even work", duration(whatIf.ideal_ns)],
      ["Ranks", report.ranks.length.toLocaleString("en")],
      [mesh.source === "unknown" ? "Mesh" : `Mesh, ${mesh.source}`, mesh.order.replace(/,/g, " ") || "unknown"],
      ["Whole steps", steps.count],
      steps.microbatches > 1 && ["Microbatches", steps.microbatches],
      steps.schedule !== null && ["Schedule", steps.schedule],
    ]),
  ];
}

function firstFew(ranks) {
  const SHOWN = 12;
  return ranks.slice(0, SHOWN).join(", ") + (ranks.length > SHOWN ? ` and ${ranks.length - SHOWN} more` : "");
}

function qualitySection() {
  const { quality, ranks, mesh } = report;
  const lost = quality.lost_records,
    missing = quality.missing_ranks,
    impossible = quality.impossible_operations;
  const unfinished = ranks.filter((rank) => !rank.complete);
  const unbounded = ranks.filter((rank) => rank.clock.bound_ns === null).length;
  const bound = ranks.reduce((worst, rank) => Math.max(worst, rank.clock.bound_ns), 0);
  const clock =
    unbounded > 0 ? `unknown on ${plural(unbounded, "rank")}` : bound > 0 ? `within ${duration(bound)}` : "none";
  const losers = ranks.filter((rank) => !rank.complete || Object.keys(rank.losses).length > 0);
  const losses = (rank) => [
    rank.rank,
    rank.host,
    Object.entries(rank.losses)
      .map(([cause, count]) => `${count} ${cause}`)
      .join(", ") || "unknown",
    rank.complete ? "yes" : "no",
  ];
  const folded = (title, content) => element("details", {}, element("summary", {}, title), content);
  return [
    facts([
      ["Lost records", alarmIf(lost > 0 || unfinished.length > 0, `${unfinished.length ? "at least " : ""}${lost}`)],
      ["Missing ranks", alarmIf(missing.length > 0, firstFew(missing) || "none")],
      ["Clock error", alarmIf(unbounded > 0, clock)],
      ["Clocks from", [...new Set(ranks.map((rank) => rank.clock.source))].join(", ")],
      ["Matched operations", quality.matched_operations.toLocaleString("en")],
      ["Impossible in time", alarmIf(impossible > 0, impossible.toLocaleString("en"))],
    ]),
    bullets([...quality.warnings, ...quality.not_checked]),
    losers.length > 0 &&
      folded(
        `Losses on ${plural(losers.length, "rank")}`,
        table(["<rank", "<host", "<lost", "ended in order"], losers.map(losses)),
      ),
    mesh.evidence.length > 0 && folded("What the mesh rests on", bullets(mesh.evidence)),
  ];
}

function stepsSection() {
  const { list, count, outliers, source } = report.steps;
  if (count === 0) return [note("No whole steps were found, so the times on this page are for the whole recording.")];
  const BAR_PIXELS = 130,
    ROOMY_STEPS = 18;
  const first = count - list.length,
    roomy = list.length <= ROOMY_STEPS;
  const odd = new Map(outliers.map((outlier) => [outlier.step, outlier]));
  const cause = (outlier) => (outlier.rank === null ? "" : `: ${outlier.cause} grew most, on rank ${outlier.rank}`);
  // A long warm-up would flatten the other steps, so it is cut off.
  const longest = (steps) => Math.max(1, ...steps.map((step) => step.duration_ns));
  const leftOut = (step) => step.warm_up || step.overlaps_interlude || step.chosen === false;
  const steady = list.filter((step) => !leftOut(step));
  const top = Math.min(longest(list), 1.5 * longest(steady.length > 0 ? steady : list));

  const describe = (index) => {
    const step = list[index],
      outlier = odd.get(first + index);
    const remarks = [
      ["prefill", "decode"].includes(step.kind) && step.kind,
      step.warm_up ? "warm-up" : step.overlaps_interlude && "left out, since it overlaps an interlude",
      outlier && `an outlier${cause(outlier)}`,
    ];
    const kind = ["", ...remarks.filter(Boolean)].join(", ");
    const costs = costCells(step.time).map((text, i) => (text === "–" ? "" : ` · ${COSTS[i].name} ${text}`));
    return `Step ${first + index} took ${duration(step.duration_ns)}${kind}${costs.join("")}`;
  };
  const columns = list.map((step, index) => {
    const stack = costBar(
      step.time,
      COSTS.reduce((sum, cost) => sum + step.time[cost.key], 0),
    );
    stack.style.height = `${(BAR_PIXELS * Math.min(step.duration_ns, top)) / top}px`;
    const mark = (step.duration_ns > top ? "↑" : "") + (step.warm_up ? "W" : odd.has(first + index) ? "▲" : "");
    const above = element("span", {}, roomy ? `${mark} ${duration(step.duration_ns)}` : mark);
    const under = element("span.under", {}, index % Math.ceil(list.length / 25) === 0 ? first + index : "");
    const attributes = { title: describe(index), "aria-label": describe(index) };
    return element(leftOut(step) ? "button.warm" : "button", attributes, element("div.column", {}, above, stack), under);
  });
  const chosen = element("p", { "aria-live": "polite" });
  roam(columns, list.length, list.length - 1, (index) => (chosen.textContent = describe(index)));
  const origin = {
    ranges: "declared by ranges",
    optimizer: "inferred from the optimizer",
    period: "inferred from repetition",
  };
  return [
    element("div.chart", {}, columns),
    legend(COSTS, element("span", {}, "W warm-up"), element("span", {}, "▲ outlier")),
    chosen,
    bullets(report.interludes),
    outliers.length > 0 &&
      element("div.scroll", {}, bullets(outliers.map((each) => `Step ${each.step} is an outlier${cause(each)}`))),
    note(
      `Steps are ${origin[source] || source}. Warm-up is left out of all means.`,
      first > 0 && ` The chart has the last ${list.length} of ${count}.`,
    ),
  ];
}
