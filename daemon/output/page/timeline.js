/* eslint-env browser */
/* global report, element, duration, bytes, plural, bar, legend, table, note, facts, choice, rankName, place, tracks,
   arrangeRows, partners, sliceAt, Painter, GUTTER, RULER, PASS_HEIGHT, LANE_HEIGHT, ROW_PADDING */
/* exported TimelineView */

const VIEW_HEIGHT = 740,
  SHORTEST_VIEW_NS = 1000;

function describeCall(call) {
  const { name, size, group, peer } = call;
  const towards = { Send: "to", Recv: "from" }[name];
  // A long list keeps its two ends.
  const list = group && group.ranks.replace(/^((?:[^,]+,){6}).+,.+(,[^,]+)$/, `$1…$2 (${group.size} in all)`);
  const members = group ? ` among ranks ${list}${group.whole ? "" : " and unknown others"}` : "";
  const peers = peer < 0 ? members : towards ? ` ${towards} rank ${peer}` : `${members}, root ${peer}`;
  return `${name || "An operation"}${size > 0 ? ` of ${bytes(size)}` : ""}${peers}`;
}

/** What is known of a slice. `select` is called with a partner that the user chooses. */
function describeSlice(slice, others, select) {
  const { rank } = slice.track;
  const title = element(
    "h3",
    {},
    `${slice.phase} on ${[rankName(rank), place(rank), rank.host, rank.pod].filter(Boolean).join(" · ")}`,
  );
  const length = ["Duration", duration(slice.end - slice.start)];
  if (!slice.calls) {
    const runs = slice.track.compute.filter(
      (run) => run.start >= slice.start && run.end <= slice.end && run.phase === slice.phase,
    );
    const total = (name, key) => runs.length > 0 && [name, duration(runs.reduce((sum, run) => sum + run[key], 0))];
    const labels = [slice.microbatch >= 0 && ["Microbatch", slice.microbatch], slice.source && ["Label", slice.source]];
    return [title, facts([length, total("Compute", "busy"), total("Host late", "hostLate"), ...labels])];
  }
  const matched = slice.wait >= 0,
    last = report.ranks[slice.lastToStart];
  const bound = slice.calls.some((call) => call.partial) ? "at least " : "";
  const doubt =
    last && last !== rank && [rank, last].some(({ clock }) => clock.bound_ns === null || clock.bound_ns > slice.wait);
  const first = Math.min(...others.map((other) => other.start)),
    whole = Math.max(...others.map((other) => other.end)) - first;
  const row = (other) => {
    const wait = Math.max(other.wait, 0),
      transfer = other.end - other.start - wait;
    return [
      element("button.link", { onclick: () => select(other) }, rankName(other.track.rank)),
      other.track.index === slice.lastToStart ? element("b", {}, "last") : "",
      bar(
        [
          ["", other.start - first],
          ["wait", wait],
          ["transfer", transfer],
        ],
        whole,
      ),
      ...[other.start - first, wait, transfer].map(duration),
    ];
  };
  const unlisted = slice.callCount - slice.calls.length;
  return [
    title,
    facts([
      length,
      ["Wait", matched ? bound + (slice.wait > 0 ? duration(slice.wait) : "0") : "unknown: no peer's record matches"],
      matched && ["Transfer", duration(slice.end - slice.start - slice.wait)],
      last && ["Last to start", `${rankName(last)}${doubt ? ", but within the clocks' error" : ""}`],
    ]),
    slice.calls.map((call) => element("p", {}, describeCall(call))),
    unlisted > 0 && note(`And ${unlisted} more in the same kernel.`),
    others.length > 1 &&
      table(
        ["<rank", "<", "=", "starts after", "wait", "transfer"],
        [...others].sort((a, b) => b.start - a.start).map(row),
      ),
    tracks.filter((track) => track.full).length < report.ranks.length && note("Only peers in full detail are listed."),
  ];
}

function scopeNote() {
  const { steps } = report.timeline,
    full = tracks.filter((track) => track.full).length;
  const absent = report.ranks.length - tracks.length,
    cut = tracks.filter((track) => track.cut !== null).length;
  const limits = [
    steps.length < report.steps.count && `only the last ${steps.length} of ${report.steps.count} steps`,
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

/** The timeline's state and controls. Times are nanoseconds, and places CSS pixels. */
class TimelineView {
  constructor() {
    this.canvas = element("canvas");
    this.spacer = element("div");
    const label = "Phase timeline. Arrows choose slices; W and S zoom, A and D pan.";
    this.viewport = element(
      "div.viewport",
      { tabindex: 0, role: "application", "aria-label": label },
      this.canvas,
      this.spacer,
    );
    this.detail = element("div", { id: "selection", "aria-live": "polite" });
    this.axes = ["pp", "dp", "cp", "tp"].filter((axis) => report.mesh.axes[axis] > 1);
    this.axis = this.axes[0];
    this.onlyFull = tracks.some((track) => !track.full);
    this.rows = [];
    this.track = null;
    this.first = Infinity;
    this.last = -Infinity;
    for (const lane of tracks.flatMap((track) => track.lanes)) {
      for (const slice of lane.slices) {
        this.first = Math.min(this.first, slice.start);
        this.last = Math.max(this.last, slice.end);
      }
    }
    this.width = this.height = this.scroll = this.start = this.end = this.frame = 0;
    this.select(null);
    this.listen();
  }

  section() {
    if (!(this.last > this.first)) return [note("No GPU work was recorded.")];
    const button = (text, label, onclick) => element("button", { "aria-label": label, onclick }, text);
    const regroup = (index) => {
      this.axis = this.axes[index];
      this.arrange();
    };
    const widen = (index) => {
      this.onlyFull = index === 0;
      this.arrange();
    };
    this.breadth = this.onlyFull && choice("Ranks", ["in full detail", "all"], 0, widen);
    const onchange = (event) => event.target.value !== "" && this.showRank(Number(event.target.value));
    const tools = [
      this.axes.length > 0 && choice("Group along", [...this.axes, "none"], 0, regroup),
      this.breadth,
      element(
        "div.choice",
        {},
        element("span", {}, "Zoom"),
        button("+", "Zoom in", () => this.zoom(0.5)),
        button("−", "Zoom out", () => this.zoom(2)),
        button("fit", "Show all steps", () => this.show(this.first, this.last)),
      ),
      tracks.length > 16 &&
        element("input", { type: "number", min: 0, placeholder: "Go to rank", "aria-label": "Go to rank", onchange }),
    ];
    const looks = [
      ["forward", "F forward"],
      ["backward", "B backward"],
      ["optimizer", "O optimizer"],
      ["pause", "paler: less compute"],
      ["wait", "wait"],
      ["transfer", "transfer"],
      ["unmatched", "unmatched"],
    ];
    const { steps } = report.timeline,
      step = steps[steps.length - 1];
    this.show(step ? step.start : this.first, step ? step.end : this.last);
    this.track = tracks.find((track) => track.rank.rank === report.findings[0]?.ranks[0]) || null;
    return [
      element("div.tools", {}, tools),
      this.viewport,
      legend(looks.map(([look, name]) => ({ look, name }))),
      scopeNote(),
      this.detail,
    ];
  }

  arrange() {
    const { rows, height } = arrangeRows(this.axis, this.onlyFull);
    this.rows = rows;
    this.height = Math.min(VIEW_HEIGHT, RULER + height);
    this.viewport.style.height = `${this.height + 2}px`;
    this.canvas.style.cssText = `width: 100%; height: ${this.height}px`;
    this.spacer.style.height = `${RULER + height - this.height}px`;
    this.reveal();
  }

  /** Scrolls to the current track, if it is out of sight. */
  reveal() {
    const row = this.rows.find(({ track }) => track === this.track),
      room = this.height - RULER;
    const top = row ? row.top - this.viewport.scrollTop : 0;
    if (row && (top < 0 || top + row.height > room)) this.viewport.scrollTop = row.top - room / 2;
    this.redraw();
  }

  showRank(number) {
    const track = tracks.find(({ rank }) => rank.rank === number);
    this.select(null);
    if (track) this.track = track;
    else this.detail.replaceChildren(note(`Rank ${number} is not in this timeline.`));
    if (track && !track.full && this.breadth) this.breadth.querySelectorAll("button")[1].click();
    this.viewport.focus();
    this.reveal();
  }

  redraw() {
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => {
      this.width = this.viewport.clientWidth;
      this.scroll = this.viewport.scrollTop;
      if (this.width > GUTTER) new Painter(this.canvas, this).paint();
    });
  }

  show(start, end) {
    const length = Math.max(Math.min(end - start, this.last - this.first), SHORTEST_VIEW_NS);
    this.start = Math.max(this.first, Math.min(start, this.last - length));
    this.end = this.start + length;
    this.redraw();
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

  hit({ offsetX, offsetY }) {
    const REACH = 4,
      y = offsetY - RULER + this.scroll;
    const row = this.rows.find(({ top, height }) => y >= top && y < top + height);
    if (!row?.track || offsetX < GUTTER || offsetY < RULER) return null;
    const { lanes } = row.track,
      lane = 1 + Math.floor((y - row.top - ROW_PADDING - PASS_HEIGHT) / LANE_HEIGHT);
    const time = this.timeAt(offsetX);
    return sliceAt(
      lanes[Math.max(0, Math.min(lane, lanes.length - 1))].slices,
      time,
      this.timeAt(offsetX + REACH) - time,
    );
  }

  select(slice) {
    this.selected = slice;
    this.partners = slice ? partners(slice) : [];
    const help = note(
      "Click an operation to see its peers and who was last. Drag to pan; Ctrl and the wheel zoom. ",
      "By keyboard, the arrows choose, W and S zoom, and A and D pan.",
    );
    const follow = (other) => {
      this.select(other);
      this.viewport.focus({ preventScroll: true });
    };
    this.detail.replaceChildren(slice ? element("div", {}, ...describeSlice(slice, this.partners, follow)) : help);
    if (!slice) return this.redraw();
    this.track = slice.track;
    if (slice.end < this.start || slice.start > this.end)
      this.pan((slice.start - this.start) / (this.end - this.start) - 0.5);
    this.reveal();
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
      escape: () => this.select(null),
    };
    viewport.onkeydown = (event) => {
      const action = keys[event.key.toLowerCase()];
      if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      action();
    };
    const onwheel = (event) => {
      const zooms = event.ctrlKey || event.metaKey;
      if (!zooms && Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return;
      event.preventDefault();
      if (zooms) this.zoom(Math.exp(Math.max(-0.4, Math.min(event.deltaY / 100, 0.4))), this.timeAt(event.offsetX));
      else this.pan(event.deltaX / this.width);
    };
    canvas.addEventListener("wheel", onwheel, { passive: false });
    let held = null,
      dragged = false;
    canvas.onpointerdown = (event) => {
      [held, dragged] = [event, false];
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (!held) canvas.title = this.hit(event)?.phase || "";
      if (!held || (!dragged && Math.hypot(event.x - held.x, event.y - held.y) < DRAG_PIXELS)) return;
      this.pan((held.x - event.x) / (this.width - GUTTER));
      viewport.scrollTop += held.y - event.y;
      [held, dragged] = [event, true];
    };
    canvas.onpointerup = canvas.onpointercancel = () => (held = null);
    canvas.onclick = (event) => dragged || this.select(this.hit(event));
    viewport.onscroll = () => this.redraw();
    new ResizeObserver(() => this.redraw()).observe(viewport);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.redraw());
  }
}
