/* eslint-env browser */
/* global report, element, duration, bytes, share, plural, COSTS, bar, costBar, costCells, legend, table, block, note */
/* exported breakdownSection */

const totalOf = (time) => COSTS.reduce((sum, cost) => sum + time[cost.key], 0);
const longName = (name) => element("span.name", { title: name }, name);

/** `rows` are [name, time]. */
function costTable(heading, rows) {
  const whole = Math.max(...rows.map(([, time]) => totalOf(time)));
  const cells = ([name, time]) => [name, costBar(time, whole), duration(totalOf(time)), ...costCells(time)];
  const headings = [`<${heading}`, "=", "total", ...COSTS.map((cost) => cost.name)];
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

function communicationBlocks() {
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
      stackTable("axis", [COSTS[1], COSTS[2], hidden], axes),
      note(`Compute hides ${share(overlap)} of communication. The bubble is left out.`),
    ),
    block(
      "Communication by phase",
      stackTable(
        "phase",
        [
          { look: "exposed", name: "exposed" },
          { ...hidden, name: "overlapped" },
        ],
        rows,
      ),
    ),
  ];
}

function microbatchBlock() {
  const { stages } = report.breakdown;
  if (!stages.some((stage) => stage.microbatches.length > 0)) return false;
  const kinds = [
    { look: "forward", name: "forward GPU" },
    { look: "host", name: "host gap" },
  ];
  kinds.push({ look: "backward", name: "backward GPU" }, kinds[1]);
  const holder = element("div");
  const row = ({ forward, backward }, index) => [
    index,
    forward.gpu_ns,
    forward.host_gap_ns,
    backward.gpu_ns,
    backward.host_gap_ns,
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

function whatIfBlock() {
  const whatIf = report.what_if,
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
    element(
      "p",
      {},
      `With even work and usual transfers a step would take ${duration(whatIf.ideal_ns)}: `,
      `the slowdown is ${whatIf.slowdown.toFixed(2)}×.`,
    ),
    table(
      ["<cause", "=", "slowdown caused by this alone", "share"],
      [
        // A finding's saving already says what its ranks cost.
        ...rows(report.findings.length > 0 ? [] : whatIf.workers, (part) => `rank ${part.rank}`),
        ...rows(report.findings.length > 0 ? [] : whatIf.stages, (part) => `stage ${part.stage}`),
        ...rows(whatIf.operations, (part) => part.phase),
      ],
    ),
    note(
      `From a replay of ${plural(whatIf.replayed_steps, "step")}, `,
      `which is ${share(whatIf.replay_error)} off the measurement. Shares overlap.`,
    ),
  );
}

function listBlocks() {
  const { top_kernels: kernels, ranges, bandwidth } = report;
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
    longName(each.ranks.replace(/,/g, ", ")),
  ];
  return [
    kernels.length > 0 && block("Top kernels, on all ranks", table(["=kernel", "calls", "total"], kernels.map(kernel))),
    bandwidth.length > 0 &&
      block(
        "Bus bandwidth, waits left out",
        table(["<axis", "<function", "size", "links", "median", "slowest", "<its ranks"], bandwidth.map(link)),
      ),
    ranges.length > 0 &&
      block(
        "Longest NVTX ranges, on average",
        table(["=range", "count", "host", "GPU span", "GPU busy"], ranges.map(range)),
      ),
  ];
}

function breakdownSection() {
  const { time, parts, stages, bubble, launch_delay_ns: delay } = report.breakdown;
  const period = report.steps.count > 0 ? "step" : "recording";
  const phases = ["forward", "backward", "optimizer", "pipeline", "other"].map((name) => [name, parts[name]]);
  return [
    costTable("phase", [[element("b", {}, period), time], ...phases]),
    legend(COSTS),
    note(
      `For the mean GPU in ${period === "step" ? "the mean step" : "the recording"}.`,
      " Transfer, wait and copy count only their exposed time.",
      time.copy_ns > 0 && ` Copies move ${bytes(time.to_host_bytes)} to the host and ${bytes(time.to_device_bytes)} to the GPU.`,
      bubble.theoretical > 0 &&
        ` The bubble is ${share(bubble.measured)} of the step; in theory ${share(bubble.theoretical)}.`,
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
    element("div.columns", {}, communicationBlocks(), microbatchBlock(), whatIfBlock(), listBlocks()),
  ];
}
