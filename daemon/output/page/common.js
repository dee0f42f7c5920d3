/* eslint-env browser */
/* exported data, element, duration, bytes, share, plural, COSTS, costOf, totalOf, bar, costBar, usedCosts, legend,
   table, block, section, note, bullets, facts, choice, stackList */

// The page's only input. Its strings reach the document as text nodes and attribute values, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);

/** Makes "tag.class.class". Attributes named "on..." are listeners; children that are empty or false are skipped. */
function element(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else node.setAttribute(key, value);
  }
  for (const child of children.flat(3)) if (child || child === 0) node.append(child);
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

const LOOKS = { idle_host_ns: "host", idle_stream_ns: "idle" };
const COSTS = data.costs.map((cost) => ({ ...cost, look: LOOKS[cost.key] || cost.name }));
const costOf = (look) => COSTS.find((cost) => cost.look === look);
const totalOf = (time) => COSTS.reduce((sum, cost) => sum + time[cost.key], 0);
const usedCosts = (times) => COSTS.filter((cost) => times.some((time) => time[cost.key] > 0));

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

function legend(entries, ...more) {
  const entry = ({ look, name, meaning = "" }) => element("span", { title: meaning }, element(`i.${look}`), name);
  return element("div.legend", {}, entries.map(entry), more);
}

/** A heading that begins with "<" is aligned left, and one that begins with "=" takes the spare width. */
function table(headings, rows) {
  const looks = headings.map((heading) => ({ "<": "left", "=": "wide" })[heading[0]] || "");
  const names = headings.map((heading) => heading.replace(/^[<=]/, ""));
  // Where the columns do not fit, each cell shows its own heading.
  const row = (tag, cells) =>
    element(
      "tr",
      {},
      cells.map((cell, i) => element(`${tag}.${looks[i]}`, { "data-label": names[i] }, cell)),
    );
  const body = element(
    "tbody",
    {},
    rows.map((cells) => row("td", cells)),
  );
  const size = names.length > 7 ? "many" : names.length > 5 ? "several" : "few";
  return element("div.scroll", {}, element(`table.${size}`, {}, element("thead", {}, row("th", names)), body));
}

const block = (title, ...children) => element("div.block", {}, element("h3", {}, title), ...children);
const section = (id, title, ...children) => element("section", { id }, title && element("h2", {}, title), ...children);
const note = (...text) => element("p.note", {}, ...text);
const bullets = (lines) =>
  lines.length > 0 &&
  element(
    "ul",
    {},
    lines.map((line) => element("li", {}, line)),
  );

/** `pairs` are [name, value], or false to be skipped. */
function facts(pairs) {
  const fact = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  return element("dl.facts", {}, pairs.filter(Boolean).map(fact));
}

/** Buttons that call `chosen` with their name. `press` shows which is in force. */
function choice(label, names, chosen) {
  const buttons = names.map((name) => element("button", { onclick: () => chosen(name) }, name));
  return {
    node: element("div.choice", { role: "group", "aria-label": label }, element("span", {}, label), buttons),
    press: (name) => buttons.forEach((button, index) => button.setAttribute("aria-pressed", names[index] === name)),
  };
}

/** Innermost first, as a Python stack is kept. */
function stackList(frames) {
  const frame = (each) => element("li", {}, `${each.function} (${each.file}${each.line ? `:${each.line}` : ""})`);
  return element("ol.stack", {}, frames.map(frame));
}
