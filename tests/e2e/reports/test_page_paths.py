"""From the verdict to the evidence, with the mouse and the keyboard, on real captures and in both browsers."""

import os
from pathlib import Path

import pytest
from harness.chromium import PAINTED, Chromium
from harness.fakes import simulate
from harness.firefox import Firefox
from harness.page import Page
from harness.product import ROOT

FRAMEWORKS = os.environ.get("NDTRACE_SAMPLE_CAPTURES")
needs_frameworks = pytest.mark.skipif(not FRAMEWORKS, reason="NDTRACE_SAMPLE_CAPTURES does not name a folder")
PYTORCH = ROOT / "tests/captures/pytorch"
PAUSES = PYTORCH / "pp2-fsdp2-pauses"
VIEW = """[timeline.start, timeline.end, timeline.axis, timeline.picker.value, timeline.track?.rank.rank,
  timeline.selected?.start, document.getElementById("selection").innerText]"""
SELECTED_COLOUR = """const [x, y] = timeline.locate(timeline.selected), box = timeline.canvas.getBoundingClientRect();
  const copy = new OffscreenCanvas(box.width, box.height).getContext("2d");
  copy.drawImage(timeline.canvas, 0, 0);
  [...copy.getImageData(x - box.left + 40, y - box.top - 4, 1, 1).data.slice(0, 3)]"""


@pytest.fixture(scope="module", params=[Chromium, Firefox])
def browser(request):
    with request.param() as browser:
        yield browser


def step_in_sight(page):
    script = "timeline.capture.report.timeline.steps.filter((step) => step.start <= middle && middle < step.end)"
    (step,) = page(f"const middle = (timeline.start + timeline.end) / 2; {script}")
    assert page("timeline.picker.value") == str(step["step"]) and page.is_in_sight(".viewport")
    return step["step"]


def test_a_finding_leads_to_its_stall_and_the_view_outlasts_a_reload_a_link_and_back(browser, product):
    page = Page(browser, product, "report", PAUSES)
    (finding,) = page.report["findings"]
    (rank,) = finding["ranks"]
    assert page.texts("h1") == page.report["verdict"][:1]
    page.click("a", "Show it in the timeline")
    assert step_in_sight(page) in finding["steps"]
    assert page.is_in_sight("#selection") and page.text("#selection h3").startswith(f"host stall on ▲ rank {rank}")
    longest_ns = max(step["duration_ns"] for step in page.report["steps"]["list"] if not step["warm_up"])
    excess_ns = longest_ns - page.report["steps"]["median_ns"]
    assert page("timeline.selected.end - timeline.selected.start") == pytest.approx(excess_ns, rel=0.3)
    first = page(VIEW)

    page.click("#timeline button", "dp")
    page.click_slice("longest(inSight.filter((slice) => slice.kind === 'operation'))")
    second = page(VIEW)
    assert all(a != b for a, b in zip(first[:3], second[:3])) and "last to start" in second[-1]
    url = page("location.href")
    browser.reload()
    assert page(VIEW) == second and page.is_in_sight(".viewport")
    page.back()
    page.back()
    assert page(VIEW) == first
    browser.open(url, 1280, 800)
    assert page(VIEW) == second and page.is_in_sight(".viewport")
    page.assert_sound()


def test_each_step_rank_and_cell_leads_to_its_place(browser, product):
    page = Page(browser, product, "report", PAUSES)
    (rank,) = page.report["findings"][0]["ranks"]
    assert page.texts("#heat .choice [aria-pressed=true]") == ["idle (host)"]
    assert page.texts(".map [aria-pressed=true] small") == [f"▲ rank {rank}"]

    outlier = page.report["steps"]["outliers"][0]["step"]
    page.click(f".chart a:nth-child({outlier + 1})")
    assert step_in_sight(page) == outlier and page("timeline.track.rank.rank") == rank
    assert page.text("#selection h3").startswith(f"Step {outlier} took")
    page(f"timeline.picker.value = 2; timeline.picker.dispatchEvent(new Event('change')); {PAINTED}")
    assert step_in_sight(page) == 2

    page.click("#selection button", "Close")
    page.click(".map button")
    assert page("timeline.track.rank.rank") == 0 and page.is_in_sight(".viewport")
    page.click("h1 a")
    assert page("timeline.track.rank.rank") == rank and page.is_in_sight(".viewport")
    page.assert_sound()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_pass_lights_up_its_microbatch_on_every_stage(browser, product, scheme):
    page = Page(browser, product, "report", PYTORCH / "interleaved-zero-bubble-pp2")
    browser.prefer(scheme)
    assert {"a later chunk", "bubble"} <= set(page.legend()) and "bubble" in page.texts("#breakdown th")
    colours = []
    for look in "forward", "backward":
        page.click_slice(f"longest(slices.filter((slice) => slice.look === '{look}' && slice.step === 3))")
        colours.append(page(SELECTED_COLOUR))
    assert sum(abs(a - b) for a, b in zip(*colours)) > 150

    lit = page("timeline.partners.map((slice) => [slice.track.rank.rank, slice.chunk, slice.look, slice.microbatch])")
    microbatch = page("timeline.selected.microbatch")
    looks = ("forward", "backward")
    assert {*map(tuple, lit)} == {
        (rank, chunk, look, microbatch) for rank in (0, 1) for chunk in (0, 1) for look in looks
    }
    assert "forward, chunk 1" in page.text("#selection")
    page.assert_sound()


@needs_frameworks
def test_prefills_and_evaluations_are_drawn_and_the_legend_has_only_what_is_there(browser, product):
    page = Page(browser, product, "report", Path(FRAMEWORKS, "serve"))
    assert not {"F forward", "B backward", "O optimizer", "bubble", "SM clock"} & set(page.legend())
    page.click_slice("longest(slices.filter((slice) => timeline.capture.nameOf(slice) === 'prefill'))")
    assert page.text("#selection h3").startswith("prefill on rank")

    page = Page(browser, product, "report", PYTORCH / "ddp-evaluation")
    assert "interlude" in page.legend() and "bubble" not in page.legend()
    page.click("#steps li a[href*=interlude]")
    assert "evaluation" in page.text("#selection") and page.is_in_sight(".viewport")
    assert page("new Set(inSight.filter((slice) => slice.kind === 'run').map((slice) => slice.track)).size") > 1
    page.assert_sound()


@needs_frameworks
def test_two_captures_lie_side_by_side_on_one_scale(browser, product):
    page = Page(browser, product, "diff", Path(FRAMEWORKS, "finetune-even"), Path(FRAMEWORKS, "finetune-slow-loader"))
    assert page.texts("#verdict h1") == [page.report["summary"]]
    boxes = page("ndtrace.timelines.map((each) => each.canvas.getBoundingClientRect().toJSON())")
    assert boxes[0]["top"] == boxes[1]["top"] and boxes[0]["right"] < boxes[1]["left"]
    before, after = page("ndtrace.timelines.map((each) => each.end - each.start)")
    assert before == pytest.approx(after)
    page.click("a", "Show it in the timeline")
    assert page("ndtrace.timelines.map((each) => each.selected?.kind ?? null)") == [None, "stall"]
    page.assert_sound()


def test_no_table_cuts_a_number_in_a_narrow_window(browser, product):
    page = Page(browser, product, "report", PAUSES, width=600)
    holders = "[...document.querySelectorAll('table')].map((table) => table.parentNode)"
    assert page(f"{holders}.filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.innerText)") == []
    cut = "[...document.querySelectorAll('td')].filter((cell) => cell.scrollWidth > cell.clientWidth + 1)"
    assert page(f"{cut}.map((cell) => cell.innerText)") == []


def test_many_hosts_with_clock_error(browser, product):
    layout = {"pp": 2, "dp": 8, "tp": 2, "ranks_per_host": 4, "steps": 6, "microbatches": 4}
    capture = simulate(
        product, **layout, clock_offset_ns=50_000_000, clock_drift_ppm=20, fault="slow_gpu", fault_rank=21
    )
    page = Page(browser, product, "report", capture.path)
    assert "within" in page.text("#quality .facts") and len({rank["host"] for rank in page.report["ranks"]}) == 8
    page.click("a", "Show it in the timeline")
    assert "ward-compute on ▲ rank 21 " in page.text("#selection h3")
    # On the common clock, no rank ends an all-reduce before another has begun it.
    page.click_slice("longest(inSight.filter((slice) => slice.axis === 'dp' && slice.track.rank.rank === 23))")
    starts, ends = zip(*page("timeline.partners.map((slice) => [slice.start, slice.end])"))
    assert len(starts) == 8 and max(starts) < min(ends)
    assert page.texts("#selection tbody td:nth-child(-n+2)")[:2] == ["▲ rank 21", "last"]

    page.click("#timeline input")
    for _ in range(2):
        page(f"timeline.viewport.scrollTop = 0; {PAINTED}")
        browser.press("3", "1", "Enter", "ArrowUp")
        assert page("[timeline.viewport.scrollTop > 0, document.activeElement.tagName]") == [True, "INPUT"]
        assert "clock error" in page.text("#selection")
        page("document.activeElement.select()")
    browser.press("9", "9", "Enter")
    assert page.is_in_sight("#selection") and page.text("#selection h3") == "The capture has no rank 99"

    point = page(
        "timeline.viewport.scrollTop = 100; const box = timeline.canvas.getBoundingClientRect(); [600, box.top + 80]"
    )
    before = page("scrollY")
    browser.wheel(point, 120)
    assert page("[scrollY, timeline.viewport.scrollTop]") == [pytest.approx(before + 120, abs=2), 100]
    page.assert_sound()
