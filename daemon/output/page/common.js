/* eslint-env browser */
/* exported report, element, duration, bytes, share, plural, COSTS, bar, costBar, costCells, legend, table, block, note,
   facts, choice, rankName, place, suspects, roam */

// The page's only input. Its strings reach the document as text nodes and attribute values, never as markup.
const report = JSON.parse(document.getElementById("data").textContent);
const suspects = new Set(report.findings.flatMap((finding) => finding.ranks));

/** Makes "tag.class.class". Attributes named "on..." are listeners; children that are null or false are skipped. */
function element(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else node.setAttribute(key, value);
  }
  for (const child of children.flat(2)) if (child !== null && child !== false) node.append(child);
  return node;
}

function scaled(value, base, units) {
  let unit = 0;
  for (; Math.abs(value) >= base && unit + 1 < units.length; ++unit) value /= base;
  const size = Math.abs(value);
  return `${value.toFixed(unit === 0 || size >= 99.95 ? 0 : size >= 9.995 ? 1 : 2)}\u00a0${units[unit]}`;
}
const duration = (ns) => (ns === null ? "?" : ns === 0 ? "–" : scaled(ns, 1000, ["ns", "µs", "ms", "s"]));
const bytes = (count) => scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const share = (part) => `${(100 * part).toFixed(part !== 0 && Math.abs(part) < 0.0995 ? 1 : 0)}%`;
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const rankName = (rank) => `${suspects.has(rank.rank) ? "▲ " : ""}rank ${rank.rank}`;

/** "pp=1 dp=0", for those of `axes` that are known and longer than 1. */
function place(rank, axes = ["pp", "dp", "cp", "tp"]) {
  const shown = axes.filter((axis) => report.mesh.axes[axis] > 1);
  return shown.map((axis) => `${axis}=${rank.coords[axis]}`).join(" ");
}

const COSTS = [
  { key: "compute_ns", look: "compute", name: "compute" },
  { key: "transfer_ns", look: "transfer", name: "transfer" },
  { key: "wait_ns", look: "wait", name: "wait" },
  { key: "bubble_ns", look: "bubble", name: "bubble" },
  { key: "copy_ns", look: "copy", name: "copy" },
  { key: "idle_host_ns", look: "host", name: "host late" },
  { key: "idle_stream_ns", look: "idle", name: "stream idle" },
];

/** `parts` are [look, size]; `whole` fills the width. */
function bar(parts, whole) {
  const piece = ([look, size]) => element(`i.${look}`, { style: `flex: 0 1 ${(100 * size) / whole}%` });
  return element("div.bar", { "aria-hidden": true }, parts.filter(([, size]) => size > 0).map(piece));
}
const costBar = (time, whole) =>
  bar(
    COSTS.map((cost) => [cost.look, time[cost.key]]),
    whole,
  );
const costCells = (time) => COSTS.map((cost) => duration(time[cost.key]));

function legend(entries, ...more) {
  const entry = ({ look, name }) => element("span", {}, element(`i.${look}`), name);
  return element("div.legend", {}, entries.map(entry), more);
}

/** A heading that begins with "<" is aligned left, and one that begins with "=" takes the spare width. */
function table(headings, rows) {
  const looks = headings.map((heading) => ({ "<": "left", "=": "wide" })[heading[0]] || "");
  const row = (tag, cells) =>
    element(
      "tr",
      {},
      cells.map((cell, i) => element(`${tag}.${looks[i]}`, {}, cell)),
    );
  const head = row(
    "th",
    headings.map((heading) => heading.replace(/^[<=]/, "")),
  );
  const body = element(
    "tbody",
    {},
    rows.map((cells) => row("td", cells)),
  );
  return element("div.scroll", {}, element("table", {}, element("thead", {}, head), body));
}

const block = (title, ...children) => element("div.block", {}, element("h3", {}, title), ...children);
const note = (...text) => element("p.note", {}, ...text);

/** `pairs` are [name, value], or false to be skipped. */
function facts(pairs) {
  const fact = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl.facts", {}, pairs.filter(Boolean).map(fact));
}

/** Buttons of which one is pressed. Calls `chosen` with the index of each later choice. */
function choice(label, names, first, chosen) {
  const buttons = names.map((name, index) => {
    const onclick = () => {
      buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === index));
      chosen(index);
    };
    return element("button", { "aria-pressed": index === first, onclick }, name);
  });
  return element("div.choice", { role: "group", "aria-label": label }, element("span", {}, label), buttons);
}

/** Makes a grid of buttons one stop of the Tab key, within which the arrows choose. */
function roam(buttons, columns, first, chosen) {
  let current = first;
  const choose = (index) => {
    buttons[current].tabIndex = -1;
    buttons[current].setAttribute("aria-pressed", false);
    current = index;
    buttons[current].tabIndex = 0;
    buttons[current].setAttribute("aria-pressed", true);
    chosen(index);
  };
  buttons.forEach((button, index) => {
    button.tabIndex = -1;
    button.onclick = () => choose(index);
    button.onkeydown = (event) => {
      const next = index + { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
      if (!buttons[next]) return;
      event.preventDefault();
      choose(next);
      buttons[next].focus();
    };
  });
  choose(first);
}
