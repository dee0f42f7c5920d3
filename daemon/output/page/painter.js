/* eslint-env browser */
/* global PASS_HEIGHT, LANE_HEIGHT, CLOCK_HEIGHT, ROW_PADDING */
/* exported Painter, GUTTER, RULER, laneTop */

const GUTTER = 112,
  RULER = 40;
const LETTERS = { forward: "F", backward: "B", optimizer: "O" };
// The same patterns as in page.css: a colour, the tile's size, and whether a pixel of it is set.
const PATTERNS = {
  wait: ["wait", 5, (x, y) => (x + y) % 5 < 2],
  bubble: ["bubble", 3, (x) => x === 0],
  copy: ["transfer", 3, (x, y) => y === 0],
  host: ["host", 4, (x, y) => x < 2 && y < 2],
};

/** From the top of its row. */
const laneTop = (lane) => ROW_PADDING + (lane === 0 ? 0 : PASS_HEIGHT + (lane - 1) * LANE_HEIGHT);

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
    this.lit = new Set(view.partners);
    // With a microbatch selected, all other passes recede.
    this.dims = view.selected?.microbatch >= 0;
  }

  colour(name) {
    if (!this.colours[name]) this.colours[name] = PATTERNS[name] ? this.pattern(...PATTERNS[name]) : this.plain(name);
    return this.colours[name];
  }

  plain(name) {
    return this.style.getPropertyValue(`--${name}`);
  }

  pattern(colour, size, isSet) {
    const tile = Object.assign(document.createElement("canvas"), { width: size, height: size });
    const pen = tile.getContext("2d");
    pen.fillStyle = this.plain(colour);
    for (let i = 0; i < size * size; ++i) {
      if (isSet(i % size, Math.floor(i / size))) pen.fillRect(i % size, Math.floor(i / size), 1, 1);
    }
    return this.pen.createPattern(tile, "repeat");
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

  /** The first of `texts` that fits, in the middle of a slice. */
  label(colour, texts, extent, y, backing = null) {
    const [left, width] = extent;
    const text = texts.find((each) => this.pen.measureText(each).width + 4 < width);
    if (!text) return;
    const half = this.pen.measureText(text).width / 2 + 3;
    if (backing) this.box(backing, left + width / 2 - half, y + 2, 2 * half, PASS_HEIGHT - 4);
    this.text(colour, text, left + width / 2, y + PASS_HEIGHT / 2 + 1, "center");
  }

  passes(track, y) {
    const inSight = ({ start, end }) => this.extent(start, end);
    const slices = track.lanes[0].slices.filter(inSight),
      fill = (slice) => this.interval(slice.look, slice.start, slice.end, y, PASS_HEIGHT);
    this.pen.globalAlpha = track.full ? 0.35 : 1;
    slices.filter(({ kind }) => kind === "pass").forEach(fill);
    // A run of kernels is as solid as it is busy.
    for (const run of track.compute.filter(inSight)) {
      this.pen.globalAlpha = Math.max(Math.min((run.busy + run.copy) / (run.end - run.start || 1), 1), 0.15);
      fill(run);
    }
    this.pen.globalAlpha = 1;
    for (const slice of slices) {
      const extent = this.extent(slice.start, slice.end);
      if (slice.kind === "stall") {
        this.box("card", extent[0], y, extent[1], PASS_HEIGHT);
        fill(slice);
        this.label("ink", ["host stall"], extent, y, "card");
      } else if (slice.kind === "pass") {
        this.passMarks(slice, extent, y);
      } else if (extent[1] > 40 && slice.look === "compute") {
        this.label("on-compute", [this.view.capture.nameOf(slice)], extent, y);
      }
    }
  }

  passMarks(pass, extent, y) {
    const { chunks } = this.view.capture.report.timeline;
    if (pass.chunk > 0)
      this.box("on-compute", extent[0], y + PASS_HEIGHT - 1 - pass.chunk * 2, extent[1], 1 + pass.chunk * 2);
    if (extent[1] >= 9) {
      const letter = pass.gradients === 2 ? "W" : LETTERS[pass.look],
        numbered = letter + (pass.microbatch >= 0 ? pass.microbatch : "");
      const chunked = chunks > 1 && pass.microbatch >= 0 && `${numbered} c${pass.chunk}`;
      this.box("card", extent[0], y, 1, PASS_HEIGHT);
      this.label("on-compute", [chunked, numbered, letter].filter(Boolean), extent, y);
    }
    if (!this.dims || this.lit.has(pass)) return;
    this.pen.globalAlpha = 0.65;
    this.box("card", extent[0], y, extent[1], PASS_HEIGHT);
    this.pen.globalAlpha = 1;
  }

  operations(lane, y) {
    for (const { start, end, wait, look } of lane.slices) {
      const height = LANE_HEIGHT - 3;
      this.interval(look, start, start + wait, y + 2, height);
      // An unmatched kernel is half as high: how much of it is wait is unknown.
      if (wait < 0) this.interval("muted", start, end, y + 2 + height / 4, height / 2);
      else this.interval("transfer", start + wait, end, y + 2, height);
    }
  }

  /** Each sample holds until the next. The line's height is the share of the GPU's highest clock. */
  clocks(samples, y) {
    const highest = Math.max(1, ...samples.map(([, mhz]) => mhz)),
      height = CLOCK_HEIGHT - 4;
    let labelled = -Infinity;
    samples.forEach(([start, mhz, reason], index) => {
      const end = samples[index + 1]?.[0] ?? Infinity,
        extent = this.extent(start, end);
      if (!extent) return;
      this.pen.globalAlpha = 0.25;
      if (reason) this.box("alarm", extent[0], y + 2, extent[1], height);
      this.pen.globalAlpha = 1;
      this.box("accent", extent[0], y + 2 + height * (1 - mhz / highest), extent[1], 2);
      if (extent[0] < labelled + 230) return;
      labelled = extent[0];
      this.text("ink", `${mhz} MHz${reason && `, throttled by ${reason}`}`, extent[0] + 4, y + height - 4);
    });
    this.text("muted", "SM clock", GUTTER - 8, y + height / 2 + 3, "right");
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
    const { width, partners, capture, axis } = this.view;
    if (heading) {
      this.box("page", 0, top, width, height);
      this.setFont(12, 600);
      return this.text("muted", heading, 10, top + height / 2 + 1);
    }
    this.box("line", 0, top + height - 1, width, 1);
    const { rank, coords } = track.rank,
      blamed = capture.culprits.has(rank),
      y = top + ROW_PADDING;
    if (track === this.view.track) this.box("accent", 0, top, 3, height);
    this.setFont(12, blamed ? 700 : 400);
    this.text(blamed ? "alarm" : "ink", capture.rankName(rank), 10, y + PASS_HEIGHT / 2 + 1);
    this.setFont(11);
    this.passes(track, y);
    this.setFont(10);
    if (axis && track.lanes.length > 1) this.text("muted", `${axis}=${coords[axis]}`, 10, top + laneTop(1) + 7);
    track.lanes.slice(1).forEach((lane, index) => {
      this.text("muted", lane.name, GUTTER - 8, top + laneTop(index + 1) + 6, "right");
      this.operations(lane, top + laneTop(index + 1));
    });
    if (track.clocks.length > 0) this.clocks(track.clocks, top + laneTop(track.lanes.length));
    for (const slice of partners.filter((each) => each.track === track)) {
      const lane = track.lanes.findIndex(({ slices }) => slices.includes(slice));
      this.outline(slice, top + laneTop(lane) + (lane > 0 ? 1 : 0), lane === 0 ? PASS_HEIGHT : LANE_HEIGHT - 1);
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
    const { steps, interludes } = this.view.capture.report.timeline;
    const mark = (text, from, to, colour = "ink") => {
      const extent = this.extent(from, to);
      if (!extent) return;
      this.box("card", extent[0], 3, extent[1], 16);
      if (from >= start) this.box("muted", extent[0], 3, 1, 16);
      if (extent[1] > this.pen.measureText(text).width + 8) this.text(colour, text, extent[0] + 5, 12);
    };
    for (const [index, { step, kind, start: from, end: to }] of steps.entries()) {
      // In a pipeline one step begins before the one before it has ended everywhere.
      const next = steps[index + 1];
      mark(
        `step ${step}${["prefill", "decode"].includes(kind) ? `, ${kind}` : ""}`,
        from,
        Math.min(next?.start ?? to, to),
      );
      if (next && next.step > step + 1) mark("left out", to, next.start, "muted");
    }
    for (const each of interludes) mark(each.kind, each.start, each.end);
  }

  paint() {
    const { rows, scroll, height, capture } = this.view;
    for (const { start, end } of capture.report.timeline.interludes) this.interval("soft", start, end, RULER, height);
    for (const row of rows) {
      const top = RULER + row.top - scroll;
      if (top + row.height > RULER && top < height) this.row(row, top);
    }
    this.ruler();
  }
}
