"""A page of `report --html` or `diff --html`, open in a browser."""

import json
import re

from harness.chromium import PAINTED

# Scripts can use `timeline`, which is the page's first, and `slices`, which are all of that.
PRELUDE = """const [timeline] = ndtrace.timelines;
const slices = timeline.capture.tracks.flatMap((track) => track.lanes).flatMap((lane) => lane.slices);
const longest = (some) => some.reduce((a, b) => (a.end - a.start > b.end - b.start ? a : b));
const inSight = slices.filter((each) => each.start >= timeline.start && each.end <= timeline.end);"""


class Page:
    def __init__(self, browser, product, *command, width=1280, height=800):
        """`command` is that of ndtrace-cli, and `report` its JSON."""
        self.browser, self.path = browser, product.new_path("report", ".html")
        self.report = product.json(*command, "--html", self.path)
        browser.open(self.path.as_uri(), width, height)
        self.assert_sound()

    def __call__(self, script):
        """The value of what follows the script's last semicolon."""
        statements, _, value = script.rpartition(";")
        return self.browser.evaluate(f"(() => {{ {PRELUDE} {statements}; return ({value}) }})()")

    def texts(self, selector):
        return self(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => node.textContent)")

    def text(self, selector):
        return self(f"document.querySelector({json.dumps(selector)}).innerText").replace("\u00a0", " ")

    def click(self, selector, text=None):
        """With the mouse, on the first match that has this text."""
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        point = self(
            f"""const wanted = {json.dumps(text)};
            const node = {nodes}.find((each) => wanted === null || each.textContent === wanted);
            node.scrollIntoView({{block: "center"}});
            const box = node.getClientRects()[0];
            [box.left + box.width / 2, box.top + box.height / 2]"""
        )
        self.browser.drag(point, point)

    def click_slice(self, script):
        """With the mouse, after zooming in on it."""
        point = self(
            f"""const slice = {script};
            timeline.show(2 * slice.start - slice.end, 2 * slice.end - slice.start);
            timeline.viewport.scrollTop = timeline.rows.find(({{track}}) => track === slice.track).top;
            timeline.viewport.scrollIntoView();
            {PAINTED}.then(() => timeline.locate(slice))"""
        )
        self.browser.drag(point, point)
        return point

    def back(self):
        self(f"history.back(); new Promise((done) => addEventListener('hashchange', done)).then(() => {PAINTED})")

    def is_in_sight(self, selector):
        return self(
            f"""const box = document.querySelector({json.dumps(selector)}).getBoundingClientRect();
            box.height > 0 && box.top >= 0 && box.bottom <= innerHeight + 1"""
        )

    def rows(self):
        return self("timeline.rows.map((row) => row.heading || row.track.rank.rank)")

    def legend(self):
        return self.texts("#timeline .legend span")

    def assert_sound(self):
        assert self.browser.problems() == []
        # Kernels' names have such words.
        text = self(
            """const body = document.body.cloneNode(true);
            body.querySelectorAll("script, .name").forEach((node) => node.remove());
            body.textContent"""
        )
        assert re.findall(r".{,40}(?:NaN|undefined|null|false|Infinity|\[object)", text) == []
        assert self("document.documentElement.scrollWidth <= innerWidth")
