/* eslint-env browser */
/* global View */
/* exported Capture, sliceAt, PASS_HEIGHT, LANE_HEIGHT, CLOCK_HEIGHT, ROW_PADDING */

// One capture as the page knows it. A track is one rank's slices, in lanes: first passes, other compute and host
// stalls, then each axis's operations. Times are nanoseconds.

const PASS_HEIGHT = 18,
  LANE_HEIGHT = 11,
  CLOCK_HEIGHT = 30,
  ROW_PADDING = 5,
  HEADING_HEIGHT = 26,
  LANES_PER_AXIS = 3;
const PASS_LOOKS = { "forward-compute": "forward", "backward-compute": "backward", optimizer: "optimizer" };

const byStart = (a, b) => a.start - b.start;
const longestOf = (items, length) =>
  items.reduce((best, each) => (best && length(best) >= length(each) ? best : each), null);

/** The slice nearest to `time`, if it is within `reach`. Of those that hold it, the last to begin. */
function sliceAt(slices, time, reach) {
  let best = null;
  for (const slice of slices) {
    const distance = Math.max(slice.start - time, time - slice.end, 0);
    if (distance <= reach) [best, reach] = [slice, distance];
  }
  return best;
}

/** Runs of compute that no pass holds, such as a prefill's or an evaluation's. Both lists go by start. */
function runsOutsidePasses(runs, passes) {
  let next = 0,
    covered = -Infinity;
  return runs.filter((run) => {
    for (; next < passes.length && passes[next].start <= run.start; ++next)
      covered = Math.max(covered, passes[next].end);
    return run.start >= covered;
  });
}

function operationLanes(operations, axes) {
  return axes.flatMap((axis) => {
    const lanes = [];
    for (const each of operations) {
      if (each.axis !== axis) continue;
      let lane = lanes.find(({ slices }) => slices[slices.length - 1].end <= each.start);
      if (!lane && lanes.length < LANES_PER_AXIS) lanes.push((lane = { name: lanes.length ? "" : axis, slices: [] }));
      (lane || lanes[lanes.length - 1]).slices.push(each);
    }
    return lanes;
  });
}

function makeTrack(report, data, index) {
  const { phases, axes, sources, functions, groups } = report.timeline;
  const track = { rank: report.ranks[index], index, full: data.full, cut: data.cut_ns, clocks: data.clocks || [] };
  const slice = (kind, [start, length, phase, step]) => ({
    kind,
    track,
    start,
    end: start + length,
    phase: phases[phase],
    step,
  });
  const pass = (fields) => {
    const [, , phase, , microbatch, source, chunk, gradients] = fields;
    const look = PASS_LOOKS[phases[phase]];
    return Object.assign(slice("pass", fields), { look, microbatch, source: sources[source], chunk, gradients });
  };
  const run = (fields) => {
    const [, , phase, , busy, hostIdle, copy, kernels] = fields;
    const look = kernels === 0 ? "copy" : PASS_LOOKS[phases[phase]] || "compute";
    return Object.assign(slice("run", fields), { look, busy, hostIdle, copy, kernels });
  };
  const stall = ([start, length, step, stack]) =>
    Object.assign(slice("stall", [start, length, 0, step]), {
      look: "host",
      stack: data.stacks[stack],
      leftOut: stack === -2,
    });
  const call = ([name, size, group, peer, state, match]) => ({
    name: functions[name],
    size,
    group: groups[group],
    peer,
    partial: state === 1,
    match,
  });
  const operation = (fields) => {
    const [, , , , axis, wait, lastToStart, bubble, callCount, calls] = fields;
    const details = { axis: axes[axis], wait, lastToStart, callCount, calls: calls.map(call) };
    return Object.assign(slice("operation", fields), details, { look: bubble ? "bubble" : "wait" });
  };
  const passes = data.passes.map(pass).sort(byStart);
  track.compute = data.compute.map(run).sort(byStart);
  const first = [...passes, ...runsOutsidePasses(track.compute, passes), ...data.stalls.map(stall)].sort(byStart);
  track.lanes = [{ name: "", slices: first }, ...operationLanes(data.operations.map(operation).sort(byStart), axes)];
  track.height = 2 * ROW_PADDING + PASS_HEIGHT + (track.lanes.length - 1) * LANE_HEIGHT;
  if (track.clocks.length > 0) track.height += CLOCK_HEIGHT;
  return track;
}

class Capture {
  /** `name` sets it apart from another capture on the same page. */
  constructor(report, name) {
    this.report = report;
    this.view = new View(name && `${name}.`);
    this.timelineId = name ? `timeline-${name}` : "timeline";
    this.tracks = report.timeline.ranks.flatMap((data, index) => (data ? [makeTrack(report, data, index)] : []));
    this.culprits = new Set(report.findings[0]?.ranks);
    this.suspects = new Set(report.findings.flatMap((finding) => finding.ranks));
    this.axes = ["pp", "dp", "cp", "tp"].filter((axis) => report.mesh.axes[axis] > 1);
  }

  /** The first finding's ranks have a filled mark, and those of lesser findings a hollow one. */
  markOf(rank) {
    return this.culprits.has(rank) ? "▲ " : this.suspects.has(rank) ? "△ " : "";
  }

  rankName(rank) {
    return `${this.markOf(rank)}rank ${rank}`;
  }

  /** "pp=1 dp=0", for those of `axes` that are known and longer than 1. */
  place(rank, axes = this.axes) {
    return axes
      .filter((axis) => this.axes.includes(axis))
      .map((axis) => `${axis}=${rank.coords[axis]}`)
      .join(" ");
  }

  trackOf(rank) {
    return this.tracks.find((track) => track.rank.rank === rank);
  }

  stepOf(number) {
    return this.report.timeline.steps.find(({ step }) => step === number);
  }

  /** A link to a place in the timeline. What `place` leaves out takes its default. */
  link(name, place, ...children) {
    const blank = { rank: null, step: null, slice: null, from: null, to: null, about: null };
    return this.view.link(name, { at: this.timelineId, ...blank, ...place }, ...children);
  }

  rankLink(rank, text = this.rankName(rank)) {
    return this.view.link("a", { at: this.timelineId, rank, slice: null, about: "rank" }, text);
  }

  stepLink(step, rank = null, text = `step ${step}`) {
    return this.link("a", { step, rank, about: "step" }, text);
  }

  /** How the URL names a slice. */
  placeOf(slice) {
    const lane = slice.track.lanes.findIndex(({ slices }) => slices.includes(slice));
    const index = slice.track.lanes[lane].slices.indexOf(slice);
    return { rank: slice.track.rank.rank, slice: `${lane}.${index}`, about: null };
  }

  sliceOf(rank, name) {
    const [lane, index] = (name || "").split(".").map((text) => parseInt(text));
    return this.trackOf(rank)?.lanes[lane]?.slices[index] || null;
  }

  /** Of the steps in the timeline, the longest in which the finding shows, or else the last ordinary one. */
  stepFor(finding) {
    const { steps } = this.report.timeline,
      { outliers, list, count } = this.report.steps;
    const own = steps.filter(({ step }) => finding?.steps?.includes(step));
    const odd = ({ step }) => outliers.some((each) => each.step === step) || list[step - count + list.length]?.warm_up;
    return (
      longestOf(own, (step) => step.duration) || steps.filter((step) => !odd(step)).pop() || steps[steps.length - 1]
    );
  }

  /** The place that shows a finding best: the longest stall, pass or transfer of its ranks in its step. */
  evidenceOf(finding) {
    const step = this.stepFor(finding)?.step ?? null;
    const tracks = this.tracks.filter(({ rank }) => finding.ranks.length === 0 || finding.ranks.includes(rank.rank));
    const kinds = { slow_host: ["stall"], slow_link: ["operation"], lost_overlap: ["operation"] }[finding.kind];
    const slices = tracks
      .flatMap((track) => track.lanes.flatMap((lane) => lane.slices))
      .filter((slice) => (kinds || ["pass", "run"]).includes(slice.kind) && slice.step === (step ?? -1));
    // The optimizer's pass is often long only because it holds a collective.
    const length = (each) => (each.look === "optimizer" ? 0 : each.end - each.start - Math.max(each.wait || 0, 0));
    const slice = longestOf(slices, length);
    if (slice) return { step, ...this.placeOf(slice) };
    return { step, rank: finding.ranks[0] ?? null, about: finding.ranks.length > 0 ? "rank" : "step" };
  }

  /** An operation on all its ranks, or a microbatch's passes on all stages of its replica. */
  partnersOf(slice) {
    if (slice.microbatch >= 0) {
      const alike = (other) => other.microbatch === slice.microbatch && other.step === slice.step;
      const replica = this.tracks.filter(({ rank }) => rank.coords.dp === slice.track.rank.coords.dp);
      return replica.flatMap((track) => track.lanes[0].slices.filter(alike));
    }
    const matches = new Set((slice.calls || []).map((call) => call.match).filter(Boolean));
    if (matches.size === 0) return [slice];
    const shares = (other) => other.calls.some((call) => matches.has(call.match));
    return this.tracks.flatMap((track) => track.lanes.slice(1).flatMap((lane) => lane.slices.filter(shares)));
  }

  /** A pass goes by its phase, and other compute by the interlude or the kind of step that it lies in. */
  nameOf(slice) {
    if (slice.kind === "stall") return "host stall";
    if (slice.look === "copy") return "copy";
    if (slice.look !== "compute") return slice.phase;
    const interlude = this.report.timeline.interludes.find(
      ({ start, end }) => slice.start >= start && slice.start < end,
    );
    const kind = slice.step < 0 ? interlude?.kind : this.stepOf(slice.step)?.kind;
    return ["prefill", "decode", "evaluation", "checkpoint"].includes(kind) ? kind : "compute";
  }

  /** Headings and tracks with their heights. A group holds the ranks that differ only along `axis`, if one is given. */
  arrange(axis, onlyFull) {
    const groups = new Map(),
      others = this.axes.filter((other) => other !== axis);
    for (const track of this.tracks.filter((each) => each.full || !onlyFull)) {
      const name = axis ? this.place(track.rank, others) : "";
      if (!groups.has(name)) groups.set(name, []);
      groups.get(name).push(track);
    }
    const rows = [];
    let top = 0;
    const add = (row) => {
      rows.push({ ...row, top });
      top += row.height;
    };
    for (const [name, members] of groups) {
      if (axis) add({ heading: `Along ${axis}${name && " at "}${name}`, height: HEADING_HEIGHT });
      if (axis) members.sort((a, b) => a.rank.coords[axis] - b.rank.coords[axis]);
      for (const track of members) add({ track, height: track.height });
    }
    return { rows, height: top };
  }
}
