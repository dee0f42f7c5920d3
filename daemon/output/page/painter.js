/* eslint-env browser */
/* global report, rankName, suspects, PASS_HEIGHT, LANE_HEIGHT, ROW_PADDING */
/* exported Painter, GUTTER, RULER */

const GUTTER = 128,
  RULER = 40;
const PASS_LOOKS = new Map([
  ["forward-compute", { colour: "forward", letter: "F" }],
  ["backward-compute", { colour: "backward", letter: "B" }],
  ["optimizer", { colour: "optimizer", letter: "O" }],
]);

/** Draws one frame. Its cost grows with the rows in sight, not with the job. */
class Painter {
  constructor(canvas, view) {
    const ratio = devicePixelRatio;
    this.view = view;
    this.style = getComputedStyle(canvas);
    this.colours = {};
    canvas.width = view.width * ratio;
    canvas.height = view.height * ratio;
    this.pen = canvas.getContext("2d");
    this.pen.scale(ratio, ratio);
    this.pen.textBaseline = "middle";
    this.setFont(11);

    const tile = Object.assign(document.createElement("canvas"), { width: 5, height: 5 });
    const pen = tile.getContext("2d");
    pen.fillStyle = this.colour("wait");
    for (let x = 0; x < 10; ++x) pen.fillRect((x + (x > 4 ? 1 : 0)) % 5, 4 - (x % 5), 1, 1);
    this.colours.hatch = this.pen.createPattern(tile, "repeat");
  }

  colour(name) {
    return this.colours[name] || (this.colours[name] = this.style.getPropertyValue(`--${name}`));
  }

  setFont(size, weight = 400) {
    this.pen.font = `${weight} ${size}px ${this.style.fontFamily}`;
  }

  x(time) {
    const { start, end, width } = this.view;
    return GUTTER + ((time - start) / (end - start)) * (width - GUTTER);
  }

  /** The left edge and the width of what is in sight of an interval, or null. */
  extent(start, end) {
    if (end < this.view.start || start > this.view.end) return null;
    const left = Math.max(this.x(start), GUTTER);
    return [left, Math.min(this.x(end), this.view.width) - left];
  }

  box(colour, x, y, width, height) {
    this.pen.fillStyle = this.colour(colour);
    this.pen.fillRect(x, y, width, height);
  }

  text(colour, text, x, y, align = "left") {
    this.pen.fillStyle = this.colour(colour);
    this.pen.textAlign = align;
    this.pen.fillText(text, x, y);
  }

  // What is narrower than a pixel is drawn paler, not wider, so that a dense lane shows how busy it is.
  interval(colour, start, end, y, height) {
    const extent = end > start && this.extent(start, end);
    if (extent) this.box(colour, extent[0], y, Math.max(extent[1], 0.4), height);
  }

  passes(track, y) {
    const fill = (slice) =>
      this.interval(PASS_LOOKS.get(slice.phase)?.colour || "idle", slice.start, slice.end, y, PASS_HEIGHT);
    this.pen.globalAlpha = track.full ? 0.35 : 0.75;
    track.lanes[0].slices.forEach(fill);
    // A run of kernels is as solid as it is busy.
    for (const run of track.compute.filter(({ start, end }) => this.extent(start, end))) {
      this.pen.globalAlpha = Math.min(run.busy / (run.end - run.start || 1), 1);
      fill(run);
    }
    this.pen.globalAlpha = 1;
    for (const pass of track.lanes[0].slices) {
      const extent = this.extent(pass.start, pass.end),
        look = PASS_LOOKS.get(pass.phase);
      if (!extent || !look || extent[1] < 9) continue;
      const label = look.letter + (pass.microbatch >= 0 && extent[1] > 24 ? pass.microbatch : "");
      this.box("card", extent[0], y, 1, PASS_HEIGHT);
      this.text("on-compute", label, extent[0] + extent[1] / 2, y + PASS_HEIGHT / 2 + 1, "center");
    }
  }

  operations(lane, y) {
    for (const { start, end, wait } of lane.slices) {
      const height = LANE_HEIGHT - 3;
      this.interval("hatch", start, start + wait, y + 2, height);
      // An unmatched kernel is half as high: how much of it is wait is unknown.
      if (wait < 0) this.interval("muted", start, end, y + 2 + height / 4, height / 2);
      else this.interval("transfer", start + wait, end, y + 2, height);
    }
  }

  outline(slice, y, height) {
    const extent = this.extent(slice.start, slice.end),
      { selected } = this.view;
    if (!extent) return;
    this.pen.strokeStyle = this.colour("ink");
    this.pen.lineWidth = slice === selected ? 2 : 1;
    this.pen.strokeRect(extent[0] - 1, y, extent[1] + 2, height);
    if (slice.track.index !== selected.lastToStart) return;
    const left = extent[0] - 32;
    this.box("ink", left, y - 1, 30, height + 2);
    this.text("card", "last", left + 15, y + height / 2 + 0.5, "center");
  }

  row({ heading, track, height }, top) {
    const { width, partners } = this.view;
    if (heading) {
      this.box("page", 0, top, width, height);
      this.setFont(12, 600);
      return this.text("muted", heading, 10, top + height / 2 + 1);
    }
    this.box("line", 0, top + height - 1, width, 1);
    const blamed = suspects.has(track.rank.rank),
      y = top + ROW_PADDING;
    if (track === this.view.track) this.box("accent", 0, top, 3, height);
    this.setFont(12, blamed ? 700 : 400);
    this.text(blamed ? "alarm" : "ink", rankName(track.rank), 10, y + PASS_HEIGHT / 2 + 1);
    this.setFont(11);
    this.passes(track, y);
    this.setFont(10);
    const laneTop = (index) => y + PASS_HEIGHT + (index - 1) * LANE_HEIGHT;
    const { axis } = this.view;
    if (axis && track.lanes.length > 1) this.text("muted", `${axis}=${track.rank.coords[axis]}`, 10, laneTop(1) + 7);
    track.lanes.slice(1).forEach((lane, index) => {
      this.text("muted", lane.name, GUTTER - 8, laneTop(index + 1) + 6, "right");
      this.operations(lane, laneTop(index + 1));
    });
    for (const slice of partners.filter((each) => each.track === track)) {
      const lane = track.lanes.findIndex(({ slices }) => slices.includes(slice));
      this.outline(slice, lane === 0 ? y : laneTop(lane) + 1, lane === 0 ? PASS_HEIGHT : LANE_HEIGHT - 1);
    }
    const cut = track.cut !== null && this.extent(track.cut, track.cut);
    if (cut) this.text("alarm", "| the rest is left out", cut[0], y + PASS_HEIGHT / 2);
  }

  ruler() {
    const { start, end, width } = this.view;
    this.box("card", 0, 0, width, RULER);
    this.box("line", 0, RULER - 1, width, 1);
    this.setFont(11);
    const least = ((end - start) * 90) / (width - GUTTER),
      power = 10 ** Math.floor(Math.log10(least));
    const tick = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= least);
    const [exponent, unit] = end > 1e10 ? [9, "s"] : [6, "ms"];
    const digits = Math.max(0, exponent - Math.floor(Math.log10(tick)));
    for (let time = Math.ceil(start / tick) * tick; time < end; time += tick) {
      this.box("idle", this.x(time), RULER - 16, 1, 16);
      this.text("muted", `${(time / 10 ** exponent).toFixed(digits)} ${unit}`, this.x(time) + 5, RULER - 10);
    }
    this.setFont(11, 600);
    const { steps } = report.timeline;
    for (const [index, step] of steps.entries()) {
      // In a pipeline one step begins before the one before it has ended everywhere.
      const extent = this.extent(step.start, steps[index + 1]?.start ?? step.end);
      if (!extent) continue;
      if (step.start >= start) this.box("muted", extent[0], 3, 1, 16);
      if (extent[1] > 60) this.text("ink", `step ${step.step}`, extent[0] + 5, 12);
    }
  }

  paint() {
    const { rows, scroll, height } = this.view;
    for (const row of rows) {
      const top = RULER + row.top - scroll;
      if (top + row.height > RULER && top < height) this.row(row, top);
    }
    this.ruler();
  }
}
