/* eslint-env browser */
/* global element */
/* exported View, showPanel */

// All that the user has chosen lives in the URL's fragment, so that a reload, a link and Back restore it.

const viewListeners = [];
let viewState = new URLSearchParams(location.hash.slice(1));
let viewTimer = 0;

function applyView(scrolls) {
  for (const listener of viewListeners) listener();
  if (scrolls) document.getElementById(viewState.get("at"))?.scrollIntoView();
}

function saveView() {
  clearTimeout(viewTimer);
  if (viewTimer !== 0) history.replaceState(null, "", `#${viewState}`);
  viewTimer = 0;
}

addEventListener("hashchange", () => {
  clearTimeout(viewTimer);
  viewTimer = 0;
  viewState = new URLSearchParams(location.hash.slice(1));
  applyView(true);
  if (!viewState.has("at")) scrollTo(0, 0);
});
history.scrollRestoration = "manual";

/** One capture's part of the fragment. Its keys begin with `prefix`, except "at", which is the section in sight. */
class View {
  constructor(prefix) {
    this.prefix = prefix;
  }

  static start() {
    applyView(true);
  }

  get(key) {
    return viewState.get(this.prefix + key);
  }

  /** Null unless it is one. */
  number(key) {
    const value = parseFloat(this.get(key));
    return Number.isFinite(value) ? value : null;
  }

  /** A change to null removes the key. */
  with(changes, base = viewState) {
    const state = new URLSearchParams(base);
    for (const [key, value] of Object.entries(changes)) {
      const name = key === "at" ? key : this.prefix + key;
      if (value === null) state.delete(name);
      else state.set(name, value);
    }
    return state;
  }

  /** Makes a change that Back undoes. */
  go(changes, scrolls = false) {
    saveView();
    const before = String(viewState);
    viewState = this.with(changes);
    if (String(viewState) !== before) history.pushState(null, "", `#${viewState}`);
    applyView(scrolls);
  }

  /** For pans and zooms, which come too often for a browser's history. */
  adjust(changes) {
    viewState = this.with(changes);
    clearTimeout(viewTimer);
    viewTimer = setTimeout(saveView, 100);
    applyView(false);
  }

  link(name, changes, ...children) {
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      this.go(changes, true);
    };
    return element(name, { href: `#${this.with(changes, new URLSearchParams())}`, onclick }, ...children);
  }

  onChange(listener) {
    viewListeners.push(listener);
  }
}

let panelOwner = null;

/** Fills the panel at the window's lower edge. With no content it closes, if `owner` has opened it. */
function showPanel(owner, content, close) {
  if (!content && owner !== panelOwner) return;
  const panel = document.getElementById("selection");
  panelOwner = content ? owner : null;
  panel.hidden = !content;
  panel.replaceChildren(element("button", { onclick: close }, "Close"), element("div", {}, content));
  panel.scrollTop = 0;
}
