/* eslint-env browser */
/* global element, duration, plural, costOf, legend, note, choice, showPanel, sliceAt, Painter, GUTTER, RULER, laneTop,
   PASS_HEIGHT, LANE_HEIGHT, describeSlice, describeRank, describeStep, describeInterlude */
/* exported Timeline */

const SHORTEST_VIEW_NS = 1000;
// The rest of the window is for the tools above and the panel below.
const SHARE_OF_WINDOW = 0.52;

function scopeNote({ report, tracks }) {
  const { steps } = report.timeline,
    full = tracks.filter((track) => track.full).length;
  const absent = report.ranks.length - tracks.length,
    cut = tracks.filter((track) => track.cut !== null).length;
  const limits = [
    steps.length < report.steps.count && `only ${steps.length} of ${report.steps.count} steps`,
    full < report.ranks.length &&
      `operations for only ${plural(full, "rank")} (any suspects, their neighbours and a sample)`,
    full < tracks.length && `passes alone for ${plural(tracks.length - full, "rank")}`,
    absent > 0 && `nothing for ${plural(absent, "rank")}`,
    cut > 0 && `only the beginning for ${plural(cut, "rank")}`,
  ].filter(Boolean);
  return (
    limits.length > 0 &&
    note(`To stay quick, this timeline has ${limits.join("; ")}. "ndtrace-cli export" writes the rest.`)
  );
}

/** Lists just what the timeline has. */
function timelineLegend({ report, tracks }) {
  const seen = new Set(report.timeline.interludes.length > 0 ? ["interlude"] : []);
  for (const track of tracks) {
    if (track.clocks.length > 0) seen.add("clock");
    if (track.clocks.some(([, , reason]) => reason)) seen.add("throttled");
    for (const run of track.compute) seen.add(run.look);
    for (const { slices } of track.lanes) {
      for (const slice of slices) {
        if (slice.kind !== "operation" || slice.wait > 0) seen.add(slice.look);
        if (slice.kind === "operation") seen.add(slice.wait < 0 ? "unmatched" : "transfer");
        if (slice.kind === "pass" && track.full) seen.add("pause");
        if (slice.chunk > 0) seen.add("chunk");
        if (slice.gradients === 2) seen.add("weights");
      }
    }
  }
  const entries = [
    { look: "forward", name: "F forward" },
    { look: "backward", name: seen.has("weights") ? "B backward, W its weights' part" : "B backward" },
    { look: "optimizer", name: "O optimizer" },
    { look: "chunk", name: "a later chunk" },
    { look: "pause", name: "faint: little compute" },
    ...["compute", "copy", "host", "wait", "bubble", "transfer"].map(costOf),
    { look: "unmatched", name: "unmatched operation" },
    { look: "interlude", name: "interlude" },
    { look: "clock", name: "SM clock" },
    { look: "throttled", name: "throttled" },
  ];
  return legend(entries.filter(({ look }) => seen.has(look)));
}

/** Shows what the URL says, and turns the user's actions into changes of that. Places are CSS pixels. */
class Timeline {
  /** With a `window` in nanoseconds, a step is first shown at that length, so that two timelines have one scale. */
  constructor(capture, window = 0) {
    this.capture = capture;
    this.view = capture.view;
    this.window = window;
    this.canvas = element("canvas");
    this.spacer = element("div");
    const label = "Timeline. Arrows choose slices; W and S zoom, A and D pan.";
    const attributes = { tabindex: 0, role: "application", "aria-label": label };
    this.viewport = element("div.viewport", attributes, this.canvas, this.spacer);
    this.first = Infinity;
    this.last = -Infinity;
    for (const { slices } of capture.tracks.flatMap((track) => track.lanes)) {
      for (const slice of slices) {
        this.first = Math.min(this.first, slice.start);
        this.last = Math.max(this.last, slice.end);
      }
    }
    this.hasSome = capture.tracks.some((track) => !track.full);
    this.rows = [];
    this.partners = [];
    this.track = this.selected = this.axis = this.arranged = this.shown = null;
    this.width = this.height = this.scroll = this.start = this.end = this.frame = 0;
    this.groups = choice("Group along", [...capture.axes, "none"], (group) => this.go({ group }));
    const narrow = (name) =>
      this.go({ ranks: name === "all" ? name : null, ...(name !== "all" && { rank: null, slice: null, about: null }) });
    this.breadth = choice("Ranks", ["in full detail", "all"], narrow);
    const option = ({ step, duration: ns }) => element("option", { value: step }, `step ${step} · ${duration(ns)}`);
    const onchange = () => this.go({ step: this.picker.value, from: null, to: null, slice: null, about: "step" });
    this.picker = element("select", { "aria-label": "Step", onchange }, capture.report.timeline.steps.map(option));
  }

  section() {
    if (!(this.last > this.first)) return [note("No GPU work was recorded.")];
    const { capture } = this;
    const button = (text, label, onclick) => element("button", { "aria-label": label, onclick }, text);
    const rank = element("input", { inputmode: "numeric", placeholder: "Go to rank", "aria-label": "Go to rank" });
    rank.onkeydown = (event) => {
      if (event.key !== "Enter" || rank.value.trim() === "") return;
      this.shown = null;
      this.go({ rank: rank.value.trim().replace(/^0+(?=\d)/, ""), slice: null, about: "rank" });
      rank.select();
    };
    const zooms = [
      button("+", "Zoom in", () => this.zoom(0.5)),
      button("−", "Zoom out", () => this.zoom(2)),
      button("fit", "Show all steps", () => this.show(this.first, this.last)),
    ];
    this.listen();
    this.view.onChange(() => this.update());
    return [
      element(
        "div.tools",
        {},
        capture.report.timeline.steps.length > 0 && this.picker,
        capture.axes.length > 0 && this.groups.node,
        this.hasSome && this.breadth.node,
        element("div.choice", {}, element("span", {}, "Zoom"), zooms),
        capture.report.ranks.length > 8 && rank,
      ),
      this.viewport,
      timelineLegend(capture),
      scopeNote(capture),
      note(
        "Click anything to have it explained. Drag to move; Ctrl and the wheel zoom, and Alt and the wheel scroll the ",
        "ranks. By keyboard, the arrows choose, W and S zoom, and A and D pan.",
      ),
    ];
  }

  go(changes) {
    this.view.go({ at: this.capture.timelineId, ...changes });
  }

  update() {
    const { capture, view } = this,
      [finding] = capture.report.findings;
    const rank = view.get("rank") === null ? finding?.ranks[0] : Number(view.get("rank"));
    this.track = capture.trackOf(rank) || null;
    this.selected = capture.sliceOf(rank, view.get("slice"));
    this.arrange(view.get("group"), this.hasSome && view.get("ranks") !== "all" && this.track?.full !== false);

    const step = capture.stepOf(view.number("step") ?? this.selected?.step) || capture.stepFor(finding);
    const [from, to] = [view.number("from"), view.number("to")];
    if (from !== null && to !== null && from < to) this.setTimes(from, to);
    else if (step) this.setTimes(step.start, Math.max(step.end, step.start + this.window));
    else this.setTimes(this.first, this.last);
    const middle = (this.start + this.end) / 2;
    this.picker.value = (from === null ? step : sliceAt(capture.report.timeline.steps, middle, Infinity))?.step;

    const shown = ["rank", "step", "slice", "about", "group", "ranks"].map((key) => view.get(key)).join();
    if (shown !== this.shown) {
      this.shown = shown;
      this.partners = this.selected ? capture.partnersOf(this.selected) : [];
      showPanel(this, this.description(), () => this.go({ slice: null, about: null }));
      this.reveal();
    }
    this.redraw();
  }

  description() {
    const { capture, view } = this;
    if (this.selected) return describeSlice(capture, this.selected, this.partners);
    if (view.get("about") === "step") return describeStep(capture, view.number("step"));
    if (view.get("about") === "interlude") return describeInterlude(capture, view.number("step"));
    return view.get("about") === "rank" && view.get("rank") !== null && describeRank(capture, view.get("rank"));
  }

  arrange(group, onlyFull) {
    const { axes } = this.capture;
    this.axis = group === "none" ? null : axes.includes(group) ? group : axes[0];
    const arranged = [this.axis, onlyFull, innerHeight].join();
    if (arranged === this.arranged) return;
    this.arranged = arranged;
    const { rows, height } = this.capture.arrange(this.axis, onlyFull);
    this.rows = rows;
    this.height = Math.min(Math.max(Math.round(SHARE_OF_WINDOW * innerHeight), 240), RULER + height);
    this.viewport.style.height = `${this.height + 2}px`;
    this.canvas.style.cssText = `width: 100%; height: ${this.height}px`;
    this.spacer.style.height = `${RULER + height - this.height}px`;
    this.groups.press(this.axis || "none");
    this.breadth.press(onlyFull ? "in full detail" : "all");
  }

  /** Scrolls to the current track, with its partners' if they fit, and out from under the panel. */
  reveal() {
    const row = this.rows.find(({ track }) => track && track === this.track),
      room = this.height - RULER;
    if (!row) return;
    const partners = new Set(this.partners.map(({ track }) => track));
    const lit = this.rows.filter((each) => each === row || partners.has(each.track));
    const all = { top: lit[0].top, height: lit[lit.length - 1].top + lit[lit.length - 1].height - lit[0].top };
    const { top, height } = all.height <= room ? all : row;
    const { scrollTop } = this.viewport;
    if (top < scrollTop || top + height > scrollTop + room) this.viewport.scrollTop = top - (room - height) / 2;
    const hidden =
      this.selected && this.locate(this.selected)[1] + row.height - document.getElementById("selection").offsetTop;
    if (hidden > 0) scrollBy(0, hidden);
  }

  /** The middle of a slice, in the window. */
  locate(slice) {
    const box = this.canvas.getBoundingClientRect(),
      lane = slice.track.lanes.findIndex(({ slices }) => slices.includes(slice));
    const middle = (Math.max(slice.start, this.start) + Math.min(slice.end, this.end)) / 2;
    const top = RULER + this.rows.find(({ track }) => track === slice.track).top - this.viewport.scrollTop;
    return [
      box.left + GUTTER + ((middle - this.start) / (this.end - this.start)) * (box.width - GUTTER),
      box.top + top + laneTop(lane) + (lane === 0 ? PASS_HEIGHT : LANE_HEIGHT) / 2,
    ];
  }

  redraw() {
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => {
      this.width = this.viewport.clientWidth;
      this.scroll = this.viewport.scrollTop;
      if (this.width > GUTTER) new Painter(this.canvas, this).paint();
    });
  }

  setTimes(start, end) {
    const last = Math.max(
      this.last,
      ...this.capture.report.timeline.steps.slice(-1).map((step) => step.start + this.window),
    );
    const length = Math.max(Math.min(end - start, last - this.first), SHORTEST_VIEW_NS);
    this.start = Math.max(this.first, Math.min(start, last - length));
    this.end = this.start + length;
  }

  show(start, end) {
    this.setTimes(start, end);
    this.view.adjust({ at: this.capture.timelineId, from: Math.round(this.start), to: Math.round(this.end) });
  }

  pan(part) {
    const shift = part * (this.end - this.start);
    this.show(this.start + shift, this.end + shift);
  }

  /** By default it zooms about the selection, if that is in sight. */
  zoom(factor, about = this.selected?.start) {
    if (!(about >= this.start && about <= this.end)) about = (this.start + this.end) / 2;
    factor = Math.max(factor, SHORTEST_VIEW_NS / (this.end - this.start));
    this.show(about - (about - this.start) * factor, about + (this.end - about) * factor);
  }

  timeAt(x) {
    return this.start + ((x - GUTTER) / (this.width - GUTTER)) * (this.end - this.start);
  }

  /** The track under the pointer, and the slice there, if any. */
  hit({ offsetX, offsetY }) {
    const REACH = 4,
      y = offsetY - RULER + this.scroll;
    const row = this.rows.find(({ top, height }) => y >= top && y < top + height);
    if (!row?.track || offsetY < RULER) return {};
    const { track } = row,
      lane = Math.max(0, 1 + Math.floor((y - row.top - laneTop(1)) / LANE_HEIGHT));
    const time = this.timeAt(offsetX),
      slices = offsetX < GUTTER ? [] : track.lanes[lane]?.slices || [];
    return { track, slice: sliceAt(slices, time, this.timeAt(offsetX + REACH) - time) };
  }

  /** The times in sight stay as they are, unless the slice lies outside them. */
  select(slice) {
    const outside = slice.end < this.start || slice.start > this.end;
    const shift = outside ? slice.start - (this.start + this.end) / 2 : 0;
    this.go({ ...this.capture.placeOf(slice), from: Math.round(this.start + shift), to: Math.round(this.end + shift) });
  }

  click(event) {
    const { track, slice } = this.hit(event);
    const step = event.offsetY < RULER && sliceAt(this.capture.report.timeline.steps, this.timeAt(event.offsetX), 0);
    if (slice) this.select(slice);
    else if (step) this.go({ step: step.step, from: null, to: null, slice: null, about: "step" });
    else this.go({ rank: track?.rank.rank ?? null, slice: null, about: track ? "rank" : null });
  }

  /** Moves the selection along its lane, or to a lane above or below. */
  move(along, across) {
    const lanes = this.rows.flatMap((row) => row.track?.lanes || []).filter(({ slices }) => slices.length > 0);
    const { selected } = this;
    if (!selected) {
      const lane = lanes.find(({ slices }) => slices[0].track === this.track) || lanes[0];
      return this.select(sliceAt(lane.slices, (this.start + this.end) / 2, Infinity));
    }
    const slices = lanes[lanes.findIndex((lane) => lane.slices.includes(selected)) + across]?.slices || [];
    const next = across
      ? sliceAt(slices, (selected.start + selected.end) / 2, Infinity)
      : slices[slices.indexOf(selected) + along];
    if (next) this.select(next);
  }

  /** The plain wheel always scrolls the page, however many ranks there are. */
  wheel(event) {
    const unit = [1, 16, innerHeight][event.deltaMode],
      [dx, dy] = [event.deltaX * unit, event.deltaY * unit];
    event.preventDefault();
    if (event.ctrlKey || event.metaKey)
      this.zoom(Math.exp(Math.max(-0.4, Math.min(dy / 100, 0.4))), this.timeAt(event.offsetX));
    else if (event.altKey) this.viewport.scrollTop += dy;
    else if (Math.abs(dx) > Math.abs(dy)) this.pan(dx / this.width);
    else scrollBy(0, dy);
  }

  listen() {
    const { canvas, viewport } = this,
      DRAG_PIXELS = 4;
    const keys = {
      arrowleft: () => this.move(-1, 0),
      arrowright: () => this.move(1, 0),
      arrowup: () => this.move(0, -1),
      arrowdown: () => this.move(0, 1),
      w: () => this.zoom(0.7),
      s: () => this.zoom(1 / 0.7),
      a: () => this.pan(-0.15),
      d: () => this.pan(0.15),
      escape: () => this.go({ slice: null, about: null }),
    };
    viewport.onkeydown = (event) => {
      const action = keys[event.key.toLowerCase()];
      if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      action();
    };
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    let held = null,
      dragged = false;
    canvas.onpointerdown = (event) => {
      [held, dragged] = [event, false];
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      const slice = !held && this.hit(event).slice;
      canvas.title = slice ? `${this.capture.nameOf(slice)}, ${duration(slice.end - slice.start)}` : "";
      if (!held || (!dragged && Math.hypot(event.x - held.x, event.y - held.y) < DRAG_PIXELS)) return;
      this.pan((held.x - event.x) / (this.width - GUTTER));
      viewport.scrollTop += held.y - event.y;
      [held, dragged] = [event, true];
    };
    canvas.onpointerup = canvas.onpointercancel = () => (held = null);
    canvas.onclick = (event) => dragged || this.click(event);
    viewport.onscroll = () => this.redraw();
    addEventListener("resize", () => this.update());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.redraw());
  }
}
