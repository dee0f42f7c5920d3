"""`report --html`, in Chromium."""

import json
import os
import resource

import pytest
from harness.browser import PAINTED, Browser
from harness.fakes import record, simulate, start_job
from harness.product import ROOT, Capture

SLOW_GPU = {"pp": 2, "dp": 2, "tp": 2, "fault": "slow_gpu", "fault_rank": 5}
# The middle of rank 4's longest wait along tp, in the window's pixels. The timeline is first zoomed to it.
LONGEST_WAIT = """(() => {
  const {track, top} = timeline.rows.find((row) => row.track?.rank.rank === 4);
  const lane = track.lanes.findIndex(({name}) => name === "tp");
  const slice = track.lanes[lane].slices.slice(-20).reduce((a, b) => (a.wait > b.wait ? a : b));
  timeline.show(2 * slice.start - slice.end, 2 * slice.end - slice.start);
  timeline.viewport.scrollIntoView();
  const box = timeline.canvas.getBoundingClientRect();
  const y = RULER + top - timeline.viewport.scrollTop + ROW_PADDING + PASS_HEIGHT + (lane - 0.5) * LANE_HEIGHT;
  return [box.left + (GUTTER + box.width) / 2, box.top + y];
})()"""


class Page:
    def __init__(self, browser, product, capture):
        self.browser, self.path = browser, product.new_path("report", ".html")
        self.report = capture.report("--html", self.path)
        browser.open(self.path.as_uri())
        self.assert_sound()

    def __call__(self, script):
        return self.browser.evaluate(script)

    def texts(self, selector):
        return self(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => node.textContent)")

    def text(self, selector):
        return self(f"document.querySelector({json.dumps(selector)}).innerText")

    def click(self, section, text):
        buttons = f"[...document.querySelectorAll('#{section} button')]"
        self(f"{buttons}.find((button) => button.textContent === {json.dumps(text)}).click(); {PAINTED}")

    def rows(self):
        return self("timeline.rows.map((row) => row.heading || row.track.rank.rank)")

    def assert_sound(self):
        assert self.browser.events("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening") == []
        requests = self.browser.events("Network.requestWillBeSent")
        assert [each["request"]["url"] for each in requests] == [self.path.as_uri()]
        text = self.text("main")
        assert [word for word in ("NaN", "undefined", "null", "false", "Infinity", "[object") if word in text] == []
        assert self("document.documentElement.scrollWidth <= innerWidth")


@pytest.fixture(scope="module")
def browser():
    with Browser() as browser:
        yield browser


def test_a_slow_gpu_is_followed_from_the_verdict_to_an_operation(browser, product):
    page = Page(browser, product, simulate(product, **SLOW_GPU))
    assert page.texts("h1") == page.report["verdict"][:1]
    assert page.texts(".finding li") == [line for finding in page.report["findings"] for line in finding["evidence"]]
    assert len(page.texts(".chart button")) == page.report["steps"]["count"]

    assert ["▲ rank 5" in cell for cell in page.texts(".map button")] == [False, False, True, False]
    assert page.texts("#cell button") == ["rank 4", "▲ rank 5"]
    compute = page.texts(".map button")
    page.click("heat", "wait")
    assert page.texts(".map button") != compute

    assert page.rows()[:3] == ["Along pp at dp=0 tp=0", 0, 4]
    page.click("timeline", "dp")
    assert page.rows()[:3] == ["Along dp at pp=0 tp=0", 0, 2]
    page.click("timeline", "tp")
    assert page.rows()[:3] == ["Along tp at pp=0 dp=0", 0, 1]

    x, y = page(LONGEST_WAIT)
    browser.drag((x, y), (x, y))
    assert page.text("#selection h3").startswith("tp-allreduce on rank 4")
    assert "among ranks 4-5" in page.text("#selection")
    assert page.texts("#selection td:nth-child(-n+2)") == ["▲ rank 5", "last", "rank 4", ""]
    start = page("timeline.start")
    browser.drag((x, y), (x + 200, y))
    assert page("timeline.start") < start and page.texts("#selection h3")
    page.assert_sound()


def test_the_keyboard_and_the_dark_scheme_work(browser, product):
    page = Page(browser, product, simulate(product, **SLOW_GPU))
    page("document.querySelector('.map [tabindex=\"0\"]').focus()")
    browser.press("ArrowUp", "ArrowRight")
    assert page.text("#cell h3") == "pp=0 dp=1"

    page.click("cell", "rank 3")
    length = page("timeline.end - timeline.start")
    browser.press("w", "w", "ArrowRight")
    assert page("timeline.end - timeline.start") < length / 2
    assert " on rank 3 " in page.text("#selection h3")
    browser.press("ArrowDown")
    assert "Last to start" in page.text("#selection")
    browser.press("Escape")
    assert page.texts("#selection h3") == []

    light = page("timeline.canvas.toDataURL()")
    browser.prefer("dark")
    assert page("timeline.canvas.toDataURL()") != light
    page.assert_sound()


def test_a_real_capture_is_shown_whole(browser, product):
    page = Page(browser, product, Capture(product, ROOT / "deploy/example/capture"))
    assert "adam_update" in page.text("#breakdown") and "To stay quick" not in page.text("#timeline")
    assert page("report.timeline.steps.length") == page.report["steps"]["count"]


def test_one_rank_with_no_steps(browser, product):
    page = Page(browser, product, record(product, "kernel only 100 7"))
    assert "No whole steps" in page.text("#steps")
    assert len(page.texts(".map button")) == 1 and page.rows() == [0]


def test_an_unknown_mesh_has_a_cell_for_each_rank(browser, product):
    product.daemon()
    ranks = start_job(product, ranks=3)
    product.start(3)
    for rank in ranks:
        rank.do("eager 5")
    page = Page(browser, product, product.stop())
    assert page.report["mesh"]["source"] == "unknown" and "mesh is unknown" in page.text("#heat")
    assert page.texts(".map small") == ["rank 0", "rank 1", "rank 2"] and page.rows() == [0, 1, 2]


def test_missing_ranks_are_shown(browser, product):
    page = Page(browser, product, simulate(product, pp=2, dp=2, tp=2, missing_ranks="2,3"))
    assert page.texts("#quality .alarm")[0] == "! 2, 3"
    assert page.texts(".map .absent") == ["missing"]


def test_a_large_job_keeps_its_suspect_and_says_what_is_left_out(browser, product):
    options = {"pp": 4, "dp": 16, "tp": 4, "microbatches": 16, "layers": 4, "kernels_per_layer": 2, "steps": 4}
    page = Page(browser, product, simulate(product, **options, fault="slow_gpu", fault_rank=201))
    assert page.path.stat().st_size < 8 << 20
    assert "only the last 1 of 4 steps" in page.text("#timeline") and "passes alone" in page.text("#timeline")
    assert {200, 201, 202, 203, 9, 73, 137} <= set(page.rows()) and not set(range(256)) <= set(page.rows())
    assert page("timeline.rows.find((row) => row.track?.rank.rank === 201).top - timeline.scroll") in range(700)
    page.click("timeline", "all")
    assert set(range(256)) <= set(page.rows())


def test_a_failure_leaves_the_old_file(product):
    capture, folder = ROOT / "deploy/example/capture", product.folder / "out"
    folder.mkdir()
    path = folder / "report.html"
    path.write_text("old")

    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert product.cli("report", product.folder / "absent", "--html", path).exit_code == 1
    assert product.cli("report", capture, "--html", path, preexec_fn=small_files).exit_code != 0
    assert "not a regular file" in product.cli("report", capture, "--html", folder).stderr
    assert "cannot write" in product.cli("report", capture, "--html", folder / "absent/report.html").stderr
    assert list(folder.iterdir()) == [path] and path.read_text() == "old"


def test_odd_names_stay_text_in_every_output(browser, product):
    markup = "</script><!--<script><img src=x>\"'\\&amp;{{data}}"
    odd = markup.encode() + b"\x1b[2J\r\xff\xe2\x80\xae"
    product.daemon("--host-name", os.fsdecode(b"H" + odd))
    (job,) = start_job(product, name=os.fsdecode(b"J" + odd))
    product.start(1)
    job.do(f"push 0x{(b'R' + odd).hex()}; kernel 0x{(b'K' + odd).hex()} 100 7; pop")

    def assert_text(command, initials):
        text = product.cli(*command).succeed().stdout_bytes.decode()
        assert text.replace("\n", "").isprintable(), command
        document = product.cli(*command, "--json").succeed().stdout_bytes.decode()
        assert document.replace("\n", "").isprintable(), command
        for initial in initials:
            assert initial + markup in text, command
            assert json.dumps(initial + markup)[1:-1] in json.dumps(json.loads(document)), command

    assert_text(["jobs"], "J")
    assert_text(["status"], "JH")
    capture = product.stop()
    assert_text(["report", capture.path], "HKR")
    assert_text(["diff", record(product, "eager 1").path, capture.path], "K")
    exported = json.dumps(json.loads(capture.export("json").read_bytes().decode()))
    assert all(json.dumps(initial + markup)[1:-1] in exported for initial in "HKR")

    page = Page(browser, product, capture)
    shown = markup + r"\x1b[2J\x0d\xff\xe2\x80\xae"
    assert page.texts("#job") == ["J" + shown] and page("document.title") == "ndtrace: J" + shown
    assert {"H" + shown, "K" + shown, "R" + shown} <= set(page.texts("td"))
    assert page.texts("img") == [] and len(page.texts("script")) == 2
