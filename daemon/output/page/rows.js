/* eslint-env browser */
/* global report, place */
/* exported tracks, arrangeRows, partners, sliceAt, PASS_HEIGHT, LANE_HEIGHT, ROW_PADDING */

// The timeline's model. A track is one rank's slices, in lanes: passes first, then each axis's operations.

const PASS_HEIGHT = 18,
  LANE_HEIGHT = 11,
  ROW_PADDING = 5,
  HEADING_HEIGHT = 26,
  LANES_PER_AXIS = 3;

const byStart = (a, b) => a.start - b.start;
const tracks = report.timeline.ranks.flatMap((data, index) => {
  if (data === null) return [];
  const track = {
    rank: report.ranks[index],
    index,
    full: data.full,
    cut: data.cut_ns,
    compute: [],
    lanes: [],
    height: 0,
  };
  const { phases, axes, sources, functions, groups } = report.timeline;
  const slice = ([start, length, phase]) => ({ track, start, end: start + length, phase: phases[phase] });
  const pass = (fields) => Object.assign(slice(fields), { microbatch: fields[3], source: sources[fields[4]] });
  const call = ([name, size, group, peer, state, match]) => ({
    name: functions[name],
    size,
    group: groups[group],
    peer,
    partial: state === 1,
    match,
  });
  const operation = (fields) => {
    const [axis, wait, lastToStart, callCount, calls] = fields.slice(3);
    return Object.assign(slice(fields), { axis: axes[axis], wait, lastToStart, callCount, calls: calls.map(call) });
  };
  const run = (fields) => Object.assign(slice(fields), { busy: fields[3], hostLate: fields[4] });
  track.compute = data.compute.map(run).sort(byStart);
  // With no passes, the runs of compute are what there is to choose.
  track.lanes.push({ name: "", slices: data.passes.length > 0 ? data.passes.map(pass).sort(byStart) : track.compute });
  const operations = data.operations.map(operation).sort(byStart);
  for (const axis of axes) {
    const lanes = [];
    for (const each of operations.filter((other) => other.axis === axis)) {
      let lane = lanes.find(({ slices }) => slices[slices.length - 1].end <= each.start);
      if (!lane && lanes.length < LANES_PER_AXIS) lanes.push((lane = { name: lanes.length ? "" : axis, slices: [] }));
      (lane || lanes[lanes.length - 1]).slices.push(each);
    }
    track.lanes.push(...lanes);
  }
  track.height = 2 * ROW_PADDING + PASS_HEIGHT + (track.lanes.length - 1) * LANE_HEIGHT;
  return [track];
});

/** Headings and tracks with their heights. A group holds the ranks that differ only along `axis`, if one is given. */
function arrangeRows(axis, onlyFull) {
  const groups = new Map();
  for (const track of tracks.filter((each) => each.full || !onlyFull)) {
    const name = axis
      ? place(
          track.rank,
          ["pp", "dp", "cp", "tp"].filter((other) => other !== axis),
        )
      : "";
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

/** The slice itself and those of other ranks in the same operations. */
function partners(slice) {
  const matches = new Set((slice.calls || []).map((call) => call.match).filter(Boolean));
  if (matches.size === 0) return [slice];
  const shares = (other) => other.calls.some((call) => matches.has(call.match));
  return tracks.flatMap((track) => track.lanes.slice(1).flatMap((lane) => lane.slices.filter(shares)));
}

/** The slice nearest to `time`, if it is within `reach`. */
function sliceAt(slices, time, reach) {
  let best = null;
  for (const slice of slices) {
    const distance = Math.max(slice.start - time, time - slice.end, 0);
    if (distance <= reach) [best, reach] = [slice, distance];
  }
  return best;
}
