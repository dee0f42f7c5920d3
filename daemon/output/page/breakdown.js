/* eslint-env browser */
/* global element, duration, bytes, share, costOf, totalOf, usedCosts, bar, costBar, legend, table, block, note */
/* exported breakdownSection, longName */

const longName = (name) => element("span.name", { title: name }, name);

/** `rows` are [name, time]. */
function costTable(heading, rows) {
  const whole = Math.max(...rows.map(([, time]) => totalOf(time)));
  const costs = usedCosts(rows.map(([, time]) => time));
  const cells = ([name, time]) => [
    name,
    costBar(time, whole),
    duration(totalOf(time)),
    ...costs.map((cost) => duration(time[cost.key])),
  ];
  const headings = [`<${heading}`, "=", "total", ...costs.map((cost) => cost.name)];
  return table(headings, rows.filter(([, time]) => totalOf(time) > 0).map(cells));
}

/** `rows` are [name, ...times], with one time for each of `kinds`. */
function stackTable(heading, kinds, rows) {
  const sum = ([, ...times]) => times.reduce((total, ns) => total + ns, 0);
  const whole = Math.max(...rows.map(sum));
  const cells = ([name, ...times]) => [
    name,
    bar(
      times.map((ns, i) => [kinds[i].look, ns]),
      whole,
    ),
    ...times.map(duration),
  ];
  return table([`<${heading}`, "=", ...kinds.map((kind) => kind.name)], rows.filter((row) => sum(row) > 0).map(cells));
}

function communicationBlocks({ report }) {
  const { time, phases, overlap_ratio: overlap } = report.breakdown;
  const hidden = { look: "hidden", name: "hidden" };
  const axes = Object.entries(time.axes).map(([axis, own]) => [axis, own.transfer_ns, own.wait_ns, own.hidden_ns]);
  const computes = report.timeline.phases.slice(0, 4);
  const rows = Object.entries(phases)
    .filter(([name]) => !computes.includes(name))
    .sort(([, a], [, b]) => b.exposed_ns - a.exposed_ns)
    .map(([name, own]) => [name, own.exposed_ns, own.total_ns - own.exposed_ns]);
  if (rows.length === 0) return [];
  return [
    block(
      "Communication by axis",
      stackTable("axis", [costOf("transfer"), costOf("wait"), hidden], axes),
      note(`The overlap is ${share(overlap)}.`, time.bubble_ns > 0 && " The bubble is left out."),
    ),
    block("Communication by phase", stackTable("phase", [{ look: "exposed", name: "exposed" }, hidden], rows)),
  ];
}

function microbatchBlock({ report }) {
  const { stages } = report.breakdown;
  if (!stages.some((stage) => stage.microbatches.length > 0)) return false;
  const kinds = ["forward", "backward"].flatMap((look) => [{ look, name: `${look} compute` }, costOf("host")]);
  const holder = element("div");
  const row = ({ forward, backward }, index) => [
    index,
    forward.compute_ns,
    forward.idle_host_ns,
    backward.compute_ns,
    backward.idle_host_ns,
  ];
  const show = (stage) => holder.replaceChildren(stackTable("number", kinds, stages[stage].microbatches.map(row)));
  show(0);
  const options = stages.map((_, stage) => element("option", {}, `stage ${stage}`));
  const picker = element(
    "select",
    { "aria-label": "Stage", onchange: (event) => show(event.target.selectedIndex) },
    options,
  );
  return block(["Microbatches ", stages.length > 1 && picker], holder);
}

function whatIfBlock(capture) {
  const { report } = capture,
    whatIf = report.what_if,
    SHOWN = 3;
  if (whatIf.replayed_steps === 0 || report.ranks.length === 1) return false;
  if (whatIf.reason !== null) return block("What if", note(whatIf.reason));
  const rows = (parts, name) =>
    parts
      .filter((part, index) => index < SHOWN && (index === 0 || part.share >= 0.05))
      .map((part) => [
        name(part),
        bar([["compute", Math.min(part.share, 1)]], 1),
        `${part.slowdown.toFixed(2)}×`,
        share(part.share),
      ]);
  return block(
    "What if",
    element("p", {}, whatIf.sentence),
    table(
      ["<cause", "=", "slowdown caused by this alone", "share"],
      [
        // A finding's saving already says what its ranks cost.
        ...rows(report.findings.length > 0 ? [] : whatIf.workers, (part) => capture.rankLink(part.rank)),
        ...rows(report.findings.length > 0 ? [] : whatIf.stages, (part) => `stage ${part.stage}`),
        ...rows(whatIf.operations, (part) => part.phase),
      ],
    ),
    note("The shares overlap, so they need not add up."),
  );
}

function listBlocks(capture) {
  const { top_kernels: kernels, ranges, bandwidth } = capture.report;
  const rate = (speed) => `${bytes(speed)}/s`;
  const kernel = (each) => [longName(each.name), each.count.toLocaleString("en"), duration(each.total_ns)];
  const range = (each) => [
    longName(each.name),
    each.count,
    ...[each.host_ns, each.gpu_span_ns, each.gpu_busy_ns].map((ns) => duration(ns / each.count)),
  ];
  const link = (each) => [
    each.axis,
    each.function,
    bytes(each.bytes),
    each.links,
    rate(each.median_bus_bytes_per_s),
    rate(each.bus_bytes_per_s),
    capture.rankLink(parseInt(each.ranks), longName(each.ranks.replace(/,/g, ", "))),
  ];
  return [
    kernels.length > 0 && block("Top kernels, on all ranks", table(["=kernel", "calls", "total"], kernels.map(kernel))),
    bandwidth.length > 0 &&
      block(
        "Bus bandwidth, without waits",
        table(["<axis", "<function", "size", "links", "median", "slowest", "<its ranks"], bandwidth.map(link)),
      ),
    ranges.length > 0 &&
      block(
        "Longest NVTX ranges, on average",
        table(["=range", "count", "host", "GPU span", "GPU busy"], ranges.map(range)),
      ),
  ];
}

function breakdownSection(capture) {
  const { report } = capture;
  const { time, parts, stages, bubble, launch_delay_ns: delay } = report.breakdown;
  const period = report.steps.count > 0 ? "step" : "recording";
  const phases = ["forward", "backward", "optimizer", "pipeline", "other"]
    .map((name) => [name, parts[name]])
    .filter(([, own]) => totalOf(own) > 0);
  return [
    costTable("phase", [[element("b", {}, period), time], ...(phases.length > 1 ? phases : [])]),
    legend(usedCosts([time])),
    note(
      `For the mean GPU in ${period === "step" ? "the mean step" : "the recording"}.`,
      " Transfer, wait and copy count only their exposed time.",
      time.copy_ns > 0 &&
        ` Copies move ${bytes(time.to_host_bytes)} to the host and ${bytes(time.to_device_bytes)} to the GPU.`,
      bubble.sentence && ` ${bubble.sentence}`,
      delay > 0 && ` The mean kernel starts ${duration(delay)} after its launch.`,
    ),
    stages.length > 1 &&
      block(
        "Pipeline stages",
        costTable(
          "stage",
          stages.map((stage, index) => [`stage ${index}`, stage.time]),
        ),
      ),
    element("div.columns", {}, communicationBlocks(capture), whatIfBlock(capture)),
    microbatchBlock(capture),
    listBlocks(capture),
  ];
}
