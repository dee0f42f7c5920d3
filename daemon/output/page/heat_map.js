/* eslint-env browser */
/* global report, element, duration, COSTS, costBar, legend, table, note, choice, rankName, place, suspects, roam */
/* exported heatSection */

const MEASURES = ["compute_ns", "idle_host_ns", "wait_ns"].map((key) => COSTS.find((cost) => cost.key === key));
const MAP_COLUMNS = 64;

/** The cells by row and column, with their ranks. Without pp and dp there is one cell for each rank. */
function heatGrid() {
  const { pp, dp } = report.mesh.axes;
  const meshed = pp !== null && dp !== null;
  const [rows, width] = meshed ? [pp, dp] : [1, report.ranks.length];
  const columns = Math.min(width, meshed || width > 64 ? MAP_COLUMNS : 8);
  const cells = Array.from({ length: rows * width }, (_, index) => {
    const row = Math.floor(index / width),
      column = index % width;
    return { column, row, ranks: [], name: meshed ? `pp=${row} dp=${column}` : `rank ${report.ranks[index].rank}` };
  });
  report.ranks.forEach((rank, index) =>
    cells[meshed ? rank.coords.pp * width + rank.coords.dp : index]?.ranks.push(rank),
  );
  return { meshed, width, columns, cells, dense: columns > 12 || cells.length > 12 * columns };
}

function cellDetail(cell, showRank) {
  if (cell.ranks.length === 0) return [element("h3", {}, cell.name), note("No rank of this cell was recorded.")];
  const whole = Math.max(...cell.ranks.map((rank) => COSTS.reduce((sum, cost) => sum + rank.step[cost.key], 0)));
  const row = (rank) => [
    element("button.link", { title: "Show in the timeline", onclick: () => showRank(rank.rank) }, rankName(rank)),
    place(rank, ["cp", "tp"]),
    [rank.host, rank.pod].filter(Boolean).join(" · "),
    costBar(rank.step, whole),
    ...MEASURES.map((measure) => duration(rank.step[measure.key])),
  ];
  const headings = ["<rank", "<", "<host", "=", ...MEASURES.map((measure) => measure.name)];
  return [element("h3", {}, cell.name), table(headings, cell.ranks.map(row)), legend(COSTS)];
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

function heatSection(showRank) {
  const grid = heatGrid(),
    { cells, dense } = grid;
  const buttons = cells.map(() => element("button"));
  const scale = element("div"),
    detail = element("div", { id: "cell", "aria-live": "polite" });
  let measure = MEASURES[report.findings[0]?.kind === "slow_host" ? 1 : 0];
  const worst = (cell) => cell.ranks.reduce((most, rank) => Math.max(most, rank.step[measure.key]), 0);
  const blamed = (cell) => cell.ranks.filter((rank) => suspects.has(rank.rank));

  const paint = () => {
    const values = cells.filter((cell) => cell.ranks.length > 0).map(worst);
    // The scale spans at least a tenth of the step, so that noise stays pale.
    const low = Math.min(...values),
      high = Math.max(...values, low + report.breakdown.duration_ns / 10, low + 1);
    const style = getComputedStyle(document.documentElement);
    const [cool, hot] = ["--cool", "--hot"].map((name) => style.getPropertyValue(name).split(",").map(Number));
    cells.forEach((cell, index) => {
      const button = buttons[index],
        marked = blamed(cell).length > 0,
        empty = cell.ranks.length === 0;
      const text = empty ? "missing" : duration(worst(cell)),
        heat = (worst(cell) - low) / (high - low);
      const colour = cool.map((channel, i) => Math.round(channel + heat * (hot[i] - channel)));
      if (empty) button.className = "absent";
      else button.style.cssText = `background: rgb(${colour}); color: ${colour[1] > 135 ? "#0b1220" : "#fff"}`;
      button.title = `${cell.name}: ${measure.name} ${text}${marked ? ", named by a finding" : ""}`;
      button.setAttribute("aria-label", button.title);
      const caption =
        blamed(cell).length > 1
          ? `▲ ${blamed(cell).length} ranks`
          : marked
            ? rankName(blamed(cell)[0])
            : grid.meshed
              ? ""
              : cell.name;
      if (dense) button.textContent = marked ? "▲" : empty ? "×" : "";
      else button.replaceChildren(text, element("small", {}, caption));
    });
    const ramp = element("span", {}, low === 0 ? "0" : duration(low), element("i.ramp"), duration(high));
    scale.replaceChildren(legend([], ramp, suspects.size > 0 && element("span", {}, "▲ named by a finding")));
  };
  paint();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);

  const culprit = cells.findIndex((cell) => cell.ranks.some((rank) => rank.rank === report.findings[0]?.ranks[0]));
  const hottest = cells.reduce((best, cell, index) => (worst(cell) > worst(cells[best]) ? index : best), 0);
  const open = (index) => detail.replaceChildren(...cellDetail(cells[index], showRank));
  roam(buttons, grid.columns, culprit >= 0 ? culprit : hottest, open);
  const measures = choice(
    "Measure",
    MEASURES.map((each) => each.name),
    MEASURES.indexOf(measure),
    (index) => {
      measure = MEASURES[index];
      paint();
    },
  );
  const period = report.steps.count > 0 ? "in the mean step" : "over the recording";
  const meaning = grid.meshed
    ? `A cell shows its highest rank ${period}. Choose one to open it.`
    : `The mesh is unknown, so each cell is one rank, ${period}.`;
  const map = element("div", {}, heatMap(grid, buttons), scale);
  return [
    element("div.tools", {}, measures, note(meaning)),
    element(grid.columns <= 4 ? "div.heat.beside" : "div.heat", {}, map, detail),
  ];
}
