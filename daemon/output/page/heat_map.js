/* eslint-env browser */
/* global element, duration, costOf, totalOf, usedCosts, costBar, legend, table, note, choice */
/* exported heatSection */

const MEASURES = ["compute", "host", "transfer", "wait"].map(costOf);
const MEASURE_OF_FINDING = { slow_host: "host", slow_link: "transfer", lost_overlap: "transfer" };
const MAP_COLUMNS = 64;

/** The cells by row and column, with their ranks. Without pp and dp there is one cell for each rank. */
function heatGrid(report) {
  const { pp, dp } = report.mesh.axes;
  const meshed = pp !== null && dp !== null;
  const [rows, width] = meshed ? [pp, dp] : [1, report.ranks.length];
  const columns = Math.min(width, meshed || width > 64 ? MAP_COLUMNS : 8);
  const cells = Array.from({ length: rows * width }, (_, index) => {
    const row = Math.floor(index / width),
      column = index % width;
    const name = meshed ? `pp=${row} dp=${column}` : `rank ${report.ranks[index].rank}`;
    return { column, row, name, ranks: [], shown: [] };
  });
  report.ranks.forEach((rank, index) =>
    cells[meshed ? rank.coords.pp * width + rank.coords.dp : index]?.ranks.push(rank),
  );
  return { meshed, width, columns, cells, dense: columns > 12 || cells.length > 12 * columns };
}

function cellDetail(capture, cell) {
  if (cell.ranks.length === 0) return [element("h3", {}, cell.name), note("No rank of this cell was recorded.")];
  const times = cell.ranks.map((rank) => rank.step),
    whole = Math.max(...times.map(totalOf));
  const row = (rank) => [
    capture.rankLink(rank.rank),
    [capture.place(rank, ["cp", "tp"]), rank.host, rank.pod].filter(Boolean).join(" · "),
    costBar(rank.step, whole),
    ...MEASURES.map((measure) => duration(rank.step[measure.key])),
  ];
  const headings = ["<rank", "<place", "=", ...MEASURES.map((measure) => measure.name)];
  return [element("h3", {}, cell.name), table(headings, cell.ranks.map(row)), legend(usedCosts(times))];
}

function heatMap(grid, buttons) {
  const { meshed, width, columns, cells, dense } = grid;
  const label = (text, span = 1) => element("span", { style: `grid-column: span ${span}` }, text);
  const map = element(dense ? "div.map.dense" : "div.map", { role: "group", "aria-label": "Heat map" });
  map.style.gridTemplateColumns = `max-content repeat(${columns}, minmax(${dense ? "8px, 40px" : "64px, 170px"}))`;
  const wrapped = width > columns,
    every = columns > 16 ? 8 : dense ? 2 : 1;
  if (meshed) {
    map.append(label(""));
    for (let column = 0; column < columns; column += every) {
      map.append(label(wrapped ? `+${column}` : `dp=${column}`, Math.min(every, columns - column)));
    }
  }
  cells.forEach((cell, index) => {
    if (cell.column % columns === 0) {
      const head = label(meshed && !wrapped ? `pp=${cell.row}` : meshed || dense ? cell.name : "");
      head.style.gridColumn = "1";
      map.append(head);
    }
    map.append(buttons[index]);
  });
  return map;
}

/** The ranks whose figure a cell shows: the culprits in it, else its other suspects, else all. */
function shownRanks(capture, cell) {
  const among = (named) => cell.ranks.filter(({ rank }) => named.has(rank));
  return [among(capture.culprits), among(capture.suspects), cell.ranks].find((ranks) => ranks.length > 0) || [];
}

const cellValue = (cell, measure) => cell.shown.reduce((most, rank) => Math.max(most, rank.step[measure.key]), 0);

/** Colours the buttons, and returns the legend. */
function paintHeat(capture, { cells, dense, meshed }, buttons, measure) {
  const values = cells.filter((cell) => cell.ranks.length > 0).map((cell) => cellValue(cell, measure));
  // The scale spans at least a tenth of the step, so that noise stays pale.
  const low = Math.min(...values),
    high = Math.max(...values, low + capture.report.breakdown.duration_ns / 10, low + 1);
  const style = getComputedStyle(document.documentElement);
  const [cool, hot] = ["--cool", "--hot"].map((name) => style.getPropertyValue(name).split(",").map(Number));
  cells.forEach((cell, index) => {
    const button = buttons[index],
      empty = cell.ranks.length === 0,
      mark = empty ? "" : capture.markOf(cell.shown[0].rank);
    const text = empty ? "missing" : duration(cellValue(cell, measure)),
      heat = (cellValue(cell, measure) - low) / (high - low);
    const colour = cool.map((channel, i) => Math.round(channel + heat * (hot[i] - channel)));
    button.className = empty ? "absent" : capture.culprits.has(cell.shown[0].rank) ? "main" : "";
    if (!empty) button.style.cssText = `background: rgb(${colour}); color: ${colour[1] > 135 ? "#0b1220" : "#fff"}`;
    const named = cell.shown.length > 1 ? `${mark}${cell.shown.length} ranks` : capture.rankName(cell.shown[0]?.rank);
    button.title = `${cell.name}: ${measure.name} ${text}${mark && ` on ${named}`}`;
    button.setAttribute("aria-label", button.title);
    if (dense) button.textContent = empty ? "×" : mark.trim();
    else button.replaceChildren(text, element("small", {}, mark ? named : meshed ? "" : cell.name));
  });
  return legend(
    [],
    element("span", {}, low === 0 ? "0" : duration(low), element("i.ramp"), duration(high)),
    capture.culprits.size > 0 && element("span", {}, "▲ the main finding"),
    capture.suspects.size > capture.culprits.size && element("span", {}, "△ a lesser finding"),
  );
}

function heatSection(capture) {
  const { report, view } = capture;
  const grid = heatGrid(report),
    { cells } = grid;
  for (const cell of cells) cell.shown = shownRanks(capture, cell);
  const buttons = cells.map((cell, index) => {
    const onclick = () => {
      // A cell of one rank has nothing more to open.
      if (cell.ranks.length !== 1) return view.go({ at: "heat", cell: index });
      view.go({ at: capture.timelineId, cell: index, rank: cell.ranks[0].rank, slice: null, about: "rank" }, true);
    };
    const onkeydown = (event) => {
      const next = index + { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -grid.columns, ArrowDown: grid.columns }[event.key];
      if (!cells[next]) return;
      event.preventDefault();
      view.adjust({ cell: next });
      buttons[next].focus();
    };
    return element("button", { tabindex: -1, onclick, onkeydown });
  });
  const scale = element("div"),
    detail = element("div", { id: "cell", "aria-live": "polite" });
  const measures = choice(
    "Measure",
    MEASURES.map(({ name }) => name),
    (name) => view.go({ at: "heat", measure: MEASURES.find((each) => each.name === name).look }),
  );

  const usual = costOf(MEASURE_OF_FINDING[report.findings[0]?.kind] || "compute");
  const blamed = cells.filter((cell) => capture.culprits.has(cell.shown[0]?.rank));
  const hottest = (blamed.length > 0 ? blamed : cells).reduce((a, b) =>
    cellValue(b, usual) > cellValue(a, usual) ? b : a,
  );
  let measure = null,
    current = null;
  const paint = () => scale.replaceChildren(paintHeat(capture, grid, buttons, measure));
  view.onChange(() => {
    const wanted = MEASURES.find(({ look }) => look === view.get("measure")) || usual;
    if (wanted !== measure) {
      measure = wanted;
      measures.press(measure.name);
      paint();
    }
    const cell = cells[view.number("cell")] || hottest;
    if (cell === current) return;
    for (const each of [current, cell].filter(Boolean)) {
      buttons[cells.indexOf(each)].tabIndex = each === cell ? 0 : -1;
      buttons[cells.indexOf(each)].setAttribute("aria-pressed", each === cell);
    }
    current = cell;
    detail.replaceChildren(...cellDetail(capture, cell));
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);

  const period = report.steps.count > 0 ? "in the mean step" : "over the recording";
  const meaning = !grid.meshed
    ? `The mesh is unknown, so each cell is one rank, ${period}.`
    : cells.length >= report.ranks.length
      ? `Each cell is one rank, ${period}.`
      : `A cell shows its marked rank, or else its highest, ${period}. Choose one to open it.`;
  return [
    element("div.tools", {}, measures.node, note(meaning)),
    element(
      grid.columns <= 2 ? "div.heat.beside" : "div.heat",
      {},
      element("div", {}, heatMap(grid, buttons), scale),
      detail,
    ),
  ];
}
