/* eslint-env browser */
/* global element, duration, plural, table, bullets, facts, stackList */
/* exported verdictSection, qualitySection */

const alarmIf = (bad, text) => (bad ? element("span.alarm", {}, `! ${text}`) : text);
const folded = (title, content) => element("details", {}, element("summary", {}, title), content);

/** The sentence, with each "rank 5" and "step 3" as a link. Of a list, the link goes to the first. */
function withLinks(capture, sentence) {
  return sentence.split(/\b((?:[Rr]ank|[Ss]tep)s? \d+(?:[-,]\d+)*)(?![\d.]*\s?(?:%|x\b|[mun]?s\b))/).map((text, i) => {
    if (i % 2 === 0) return text;
    const number = parseInt(text.split(" ")[1]);
    return /^r/i.test(text) ? capture.rankLink(number, text) : capture.stepLink(number, null, text);
  });
}

function findingCard(capture, finding, index) {
  const { title, what, evidence, cause, code, stack, next } = finding;
  return element(
    index === 0 ? "div.finding.main" : "div.finding",
    {},
    element("h3", {}, `${index === 0 ? "▲" : "△"} ${title}`),
    index > 0 && element("p", {}, withLinks(capture, what)),
    bullets(evidence.map((line) => withLinks(capture, line))),
    element("p", {}, `Cause: ${cause || "unknown"}.`, code && [" Code: ", element("code", {}, code)]),
    stack && folded("The whole stack", stackList(stack)),
    element("p", {}, `Next: ${next}`),
    capture.link("a.go", capture.evidenceOf(finding), "Show it in the timeline"),
  );
}

function verdictSection(capture) {
  const { report } = capture,
    { steps, what_if: whatIf, mesh, quality } = report;
  const [headline, ...rest] = report.verdict.map((sentence) => withLinks(capture, sentence));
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
    report.findings.map((finding, index) => findingCard(capture, finding, index)),
    quality.warnings.length > 0 && element("div.warnings", {}, bullets(quality.warnings)),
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

function qualitySection(capture) {
  const { quality, ranks, mesh } = capture.report;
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
    capture.rankLink(rank.rank),
    rank.host,
    Object.entries(rank.losses)
      .map(([cause, count]) => `${count} ${cause}`)
      .join(", ") || "unknown",
    rank.complete ? "yes" : "no",
  ];
  return [
    facts([
      ["Lost records", alarmIf(lost > 0 || unfinished.length > 0, `${unfinished.length ? "at least " : ""}${lost}`)],
      ["Missing ranks", alarmIf(missing.length > 0, firstFew(missing) || "none")],
      ["Clock error", alarmIf(unbounded > 0, clock)],
      ["Clocks from", [...new Set(ranks.map((rank) => rank.clock.source))].join(", ")],
      ["Matched operations", quality.matched_operations.toLocaleString("en")],
      ["Impossible operations", alarmIf(impossible > 0, impossible.toLocaleString("en"))],
    ]),
    bullets(quality.not_checked.map((sentence) => withLinks(capture, sentence))),
    losers.length > 0 &&
      folded(
        `Losses on ${plural(losers.length, "rank")}`,
        table(["<rank", "<host", "<lost", "ended cleanly"], losers.map(losses)),
      ),
    mesh.evidence.length > 0 && folded("How the mesh was inferred", bullets(mesh.evidence)),
  ];
}
