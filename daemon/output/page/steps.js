/* eslint-env browser */
/* global element, duration, totalOf, usedCosts, costBar, legend, note, bullets */
/* exported stepsSection, stepRemarks, chartTop */

const isLeftOut = (step) => step.warm_up || step.overlaps_interlude || step.chosen === false;

/** What sets a step apart, as words. `step` is absent if the chart does not have it. */
function stepRemarks({ report }, number, step) {
  const outlier = report.steps.outliers.find((each) => each.step === number);
  return [
    ["prefill", "decode"].includes(step?.kind) && step.kind,
    step?.warm_up ? "warm-up" : step?.overlaps_interlude && "left out, since it overlaps an interlude",
    outlier && `an outlier${outlier.rank === null ? "" : `, mostly through ${outlier.cause} on rank ${outlier.rank}`}`,
  ].filter(Boolean);
}

/** The time at the chart's top. A long warm-up would flatten the other steps, so it is cut off. */
function chartTop({ report }) {
  const { list } = report.steps;
  const longest = (steps) => Math.max(1, ...steps.map((step) => step.duration_ns));
  const steady = list.filter((step) => !isLeftOut(step));
  return Math.min(longest(list), 1.5 * longest(steady.length > 0 ? steady : list));
}

function stepsSection(capture, top = chartTop(capture), roomySteps = 18) {
  const { report, view } = capture,
    { list, count, outliers, source } = report.steps;
  if (count === 0) return [note("No whole steps were found, so the times on this page are for the whole recording.")];
  const BAR_PIXELS = 130;
  const first = count - list.length;
  const odd = new Map(outliers.map((outlier) => [outlier.step, outlier]));
  const columns = list.map((step, index) => {
    const number = first + index,
      stack = costBar(step.time, totalOf(step.time));
    stack.style.height = `${(BAR_PIXELS * Math.min(step.duration_ns, top)) / top}px`;
    const mark = (step.duration_ns > top ? "↑" : "") + (step.warm_up ? "W" : odd.has(number) ? "!" : "");
    const above = element("span", {}, list.length <= roomySteps ? `${mark} ${duration(step.duration_ns)}` : mark);
    const under = element("span.under", {}, index % Math.ceil(list.length / 20) === 0 ? String(number) : "");
    const place = { step: number, rank: odd.get(number)?.rank ?? null, about: "step" };
    const link = capture.link(isLeftOut(step) ? "a.warm" : "a", place, element("div.column", {}, above, stack), under);
    link.title = [`Step ${number} took ${duration(step.duration_ns)}`, ...stepRemarks(capture, number, step)].join(
      ", ",
    );
    link.setAttribute("aria-label", link.title);
    link.onkeydown = (event) => columns[index + { ArrowLeft: -1, ArrowRight: 1 }[event.key]]?.focus();
    return link;
  });
  // The chart is one stop of the Tab key, within which the arrows move.
  view.onChange(() => {
    const current = (view.number("step") ?? -1) - first;
    columns.forEach((link, index) => {
      link.setAttribute("aria-current", index === current);
      link.tabIndex = index === (columns[current] ? current : 0) ? 0 : -1;
    });
  });
  const outlierLine = ({ step, rank }) => [
    capture.stepLink(step, rank, `Step ${step}`),
    ` is ${stepRemarks(capture, step).pop()}`,
  ];
  const interludeLine = ({ kind, after_step: step, start, end }) => [
    capture.link("a", { step, from: start, to: end, about: "interlude" }, `After step ${step}`),
    `: ${kind}, ${duration(end - start)}`,
  ];
  const lines = [...outliers.map(outlierLine), ...report.timeline.interludes.map(interludeLine)];
  const origin = {
    ranges: "declared by NVTX ranges",
    optimizer: "inferred from the optimizer",
    period: "inferred from repetition",
  };
  return [
    element("div.chart", {}, columns),
    legend(
      usedCosts(list.map((step) => step.time)),
      list.some((step) => step.warm_up) && element("span", {}, "W warm-up"),
      outliers.length > 0 && element("span", {}, "! outlier"),
    ),
    bullets(report.interludes),
    lines.length > 0 && element("div.scroll", {}, bullets(lines)),
    note(
      `Steps are ${origin[source] || source}. Warm-up is left out of all means.`,
      first > 0 && ` The chart has the last ${list.length} of ${count}.`,
    ),
  ];
}
