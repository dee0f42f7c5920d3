/* eslint-env browser */
/* global element, duration, bytes, costOf, usedCosts, bar, table, note, facts, stackList, stepRemarks */
/* exported describeSlice, describeRank, describeStep, describeInterlude */

// What the panel says of a selection.

const heading = (...text) => element("h3", {}, ...text);
const costFacts = (time) => usedCosts([time]).map((cost) => [cost.name, duration(time[cost.key])]);
const whereIs = (capture, rank) =>
  [capture.rankName(rank.rank), capture.place(rank), rank.host, rank.pod].filter(Boolean).join(" · ");
const sliceLink = (capture, slice, text) => capture.view.link("a", capture.placeOf(slice), text);

function describeCall({ name, size, group, peer }) {
  const towards = { Send: "to", Recv: "from" }[name];
  // A long list keeps its two ends.
  const list = group && group.ranks.replace(/^((?:[^,]+,){6}).+,.+(,[^,]+)$/, `$1…$2 (${group.size} in all)`);
  const members = group ? ` among ranks ${list}${group.whole ? "" : " and unknown others"}` : "";
  const peers = peer < 0 ? members : towards ? ` ${towards} rank ${peer}` : `${members}, root ${peer}`;
  return `${name || "An operation"}${size > 0 ? ` of ${bytes(size)}` : ""}${peers}`;
}

function describeOperation(capture, slice, others) {
  const { rank } = slice.track,
    matched = slice.wait >= 0,
    last = capture.report.ranks[slice.lastToStart];
  const bound = slice.calls.some((call) => call.partial) ? "at least " : "";
  const doubt =
    last && last !== rank && [rank, last].some(({ clock }) => clock.bound_ns === null || clock.bound_ns > slice.wait);
  const first = Math.min(...others.map((other) => other.start)),
    whole = Math.max(...others.map((other) => other.end)) - first;
  const row = (other) => {
    const wait = Math.max(other.wait, 0),
      transfer = other.end - other.start - wait;
    const parts = [
      ["", other.start - first],
      [other.look, wait],
      ["transfer", transfer],
    ];
    return [
      sliceLink(capture, other, capture.rankName(other.track.rank.rank)),
      other.track.index === slice.lastToStart ? element("b", {}, "last") : "",
      bar(parts, whole),
      ...[other.start - first, wait, transfer].map(duration),
    ];
  };
  const unlisted = slice.callCount - slice.calls.length,
    waited = matched ? bound + (slice.wait > 0 ? duration(slice.wait) : "0") : "unknown: no peer's record matches";
  const headings = ["<rank", "<", "=", "starts after", slice.look, "transfer"];
  return [
    facts([
      ["duration", duration(slice.end - slice.start)],
      [slice.look, waited],
      matched && ["transfer", duration(slice.end - slice.start - slice.wait)],
      last && ["last to start", [capture.rankLink(last.rank), doubt && ", but within the clocks' error"]],
    ]),
    slice.calls.map((call) => element("p", {}, describeCall(call))),
    unlisted > 0 && note(`And ${unlisted} more in the same kernel.`),
    others.length > 1 && table(headings, [...others].sort((a, b) => b.start - a.start).map(row)),
    capture.tracks.filter((track) => track.full).length < capture.report.ranks.length &&
      note("Only peers in full detail are listed."),
  ];
}

function describeStall({ start, end, stack, leftOut }) {
  const absent = leftOut ? "This page leaves its Python stack out." : "The capture has no Python stack from this time.";
  return [
    facts([
      [costOf("host").name, duration(end - start)],
      stack && ["code", element("code", {}, stack.code)],
      stack?.collects_garbage && ["cause", "garbage_collection"],
    ]),
    note("The GPU had nothing to run, because the host had not launched the next kernel. ", !stack && absent),
    stack && stackList(stack.frames),
  ];
}

function describeCompute(capture, slice, others) {
  const { track } = slice,
    inside = (each) => each.start >= slice.start && each.end <= slice.end;
  const runs = slice.kind === "run" ? [slice] : track.compute.filter((run) => inside(run) && run.phase === slice.phase);
  const stalls = track.lanes[0].slices.filter((each) => each.kind === "stall" && inside(each));
  const sum = (items, value) => items.reduce((total, each) => total + value(each), 0);
  const cost = (look, ns) => ns > 0 && [costOf(look).name, duration(ns)];
  const [, mhz, reason] = track.clocks.filter(([time]) => time <= slice.end).pop() || [];
  const { chunks } = capture.report.timeline;
  const inLine = others.filter(
    (other) => capture.place(other.track.rank, ["cp", "tp"]) === capture.place(track.rank, ["cp", "tp"]),
  );
  const row = (other) => [
    sliceLink(capture, other, capture.rankName(other.track.rank.rank)),
    capture.place(other.track.rank, ["pp"]),
    `${other.look}${chunks > 1 ? `, chunk ${other.chunk}` : ""}`,
    duration(other.start - inLine[0].start),
    duration(other.end - other.start),
  ];
  inLine.sort((a, b) => a.start - b.start);
  return [
    facts([
      ["duration", duration(slice.end - slice.start)],
      cost(
        "compute",
        sum(runs, (run) => run.busy),
      ),
      cost(
        "copy",
        sum(runs, (run) => run.copy),
      ),
      track.full && cost("host", sum(runs, (run) => run.hostIdle) + sum(stalls, ({ start, end }) => end - start)),
      slice.microbatch >= 0 && ["microbatch", slice.microbatch],
      slice.microbatch >= 0 && chunks > 1 && ["chunk", slice.chunk],
      slice.gradients > 0 && ["gradients of", slice.gradients === 1 ? "inputs" : "weights"],
      slice.source && ["phase is", slice.source],
      mhz !== undefined && ["SM clock", `${mhz} MHz${reason && `, throttled by ${reason}`}`],
    ]),
    inLine.length > 1 && table(["<rank", "<stage", "<pass", "starts after", "duration"], inLine.map(row)),
  ];
}

/** `others` are its partners. */
function describeSlice(capture, slice, others) {
  const describe = { operation: describeOperation, stall: () => describeStall(slice) }[slice.kind] || describeCompute;
  const step = slice.step >= 0 ? ` in step ${slice.step}` : "";
  return [
    heading(`${capture.nameOf(slice)} on ${whereIs(capture, slice.track.rank)}${step}`),
    describe(capture, slice, others),
  ];
}

function describeRank(capture, text) {
  const { ranks, findings, steps } = capture.report;
  const rank = ranks.find((each) => String(each.rank) === text);
  if (!rank)
    return [
      heading(`The capture has no rank ${text}`),
      note(`Its ranks go from ${ranks[0].rank} to ${ranks[ranks.length - 1].rank}.`),
    ];
  const bound = rank.clock.bound_ns;
  return [
    heading(whereIs(capture, rank), steps.count > 0 ? ", in the mean step" : ", over the recording"),
    facts([
      ...costFacts(rank.step),
      bound !== 0 && ["clock error", bound === null ? "unknown" : `within ${duration(bound)}`],
    ]),
    findings.filter((finding) => finding.ranks.includes(rank.rank)).map(({ title }) => element("p", {}, title)),
    !capture.trackOf(rank.rank) &&
      note(`This timeline leaves it out. "ndtrace-cli export --ranks ${rank.rank}" has it.`),
  ];
}

function describeStep(capture, number) {
  const { list, count, outliers } = capture.report.steps;
  if (!(Number.isInteger(number) && number >= 0 && number < count))
    return [heading(`The capture has no step ${number}`)];
  const step = list[number - count + list.length],
    ns = step?.duration_ns ?? capture.stepOf(number)?.duration;
  const culprit = outliers.find((each) => each.step === number)?.rank ?? null;
  return [
    heading([`Step ${number}${ns ? ` took ${duration(ns)}` : ""}`, ...stepRemarks(capture, number, step)].join(", ")),
    step && facts([...costFacts(step.time), culprit !== null && ["grew most on", capture.rankLink(culprit)]]),
    step && note("The costs are those of the mean GPU."),
    !capture.stepOf(number) &&
      note(`This timeline leaves it out. "ndtrace-cli report --steps ${number} --html FILE" has it.`),
  ];
}

function describeInterlude(capture, step) {
  const own = capture.report.timeline.interludes.filter((each) => each.after_step === step);
  return [
    heading(`The interlude after step ${step}`),
    facts(own.map(({ kind, start, end }) => [kind, duration(end - start)])),
    note("It belongs to no step, and counts in no step's time."),
  ];
}
