"""What `report --html` shows of simulated jobs and of those on fake GPUs, in Chromium."""

import json
import os
import resource

import pytest
from harness.chromium import Chromium
from harness.fakes import record, simulate, start_job
from harness.nvml import FakeNvml
from harness.page import Page
from harness.processes import wait_until
from harness.product import ROOT
from harness.python import SCRIPT, line_of, start_python_job

SLOW_GPU = {"pp": 2, "dp": 2, "tp": 2, "fault": "slow_gpu", "fault_rank": 5}


@pytest.fixture(scope="module")
def browser():
    with Chromium() as browser:
        yield browser


def test_a_slow_gpu_is_followed_from_the_verdict_to_an_operation(browser, product):
    page = Page(browser, product, "report", simulate(product, **SLOW_GPU).path)
    assert page.texts(".finding li") == [line for finding in page.report["findings"] for line in finding["evidence"]]
    assert len(page.texts(".chart a")) == page.report["steps"]["count"]

    assert ["▲ rank 5" in cell for cell in page.texts(".map button")] == [False, False, True, False]
    assert page.texts("#cell a") == ["rank 4", "▲ rank 5"]
    page.click("#heat button", "wait")
    own_wait = page.texts("#cell tbody tr:last-child td:last-child")[0]
    assert page.texts(".map .main") == [f"{own_wait}▲ rank 5"]

    assert page.rows()[:3] == ["Along pp at dp=0 tp=0", 0, 4]
    page.click("#timeline button", "dp")
    assert page.rows()[:3] == ["Along dp at pp=0 tp=0", 0, 2]
    page.click("#timeline button", "tp")
    assert page.rows()[:3] == ["Along tp at pp=0 dp=0", 0, 1]

    x, y = page.click_slice("longest(inSight.filter((slice) => slice.axis === 'tp' && slice.track.rank.rank === 4))")
    assert page.text("#selection h3").startswith("tp-allreduce on rank 4")
    assert "among ranks 4-5" in page.text("#selection")
    assert page.texts("#selection td:nth-child(-n+2)") == ["▲ rank 5", "last", "rank 4", ""]
    start = page("timeline.start")
    browser.drag((x, y), (x + 200, y))
    assert page("timeline.start") < start and page.texts("#selection h3")
    page.assert_sound()


def test_the_keyboard_works(browser, product):
    page = Page(browser, product, "report", simulate(product, **SLOW_GPU).path)
    page("document.querySelector('.map [tabindex=\"0\"]').focus()")
    browser.press("ArrowUp", "ArrowRight")
    assert page.text("#cell h3") == "pp=0 dp=1"

    page.click("#cell a", "rank 3")
    length = page("timeline.viewport.focus(); timeline.end - timeline.start")
    browser.press("w", "w", "ArrowRight")
    assert page("timeline.end - timeline.start") < length / 2
    assert " on rank 3 " in page.text("#selection h3")
    browser.press("ArrowDown")
    assert "last to start" in page.text("#selection")
    browser.press("Escape")
    assert page.texts("#selection h3") == []
    page.assert_sound()


@pytest.mark.plain_build
def test_a_host_stall_opens_to_its_python_stack(browser, product):
    product.daemon()
    (job,) = start_python_job(product)
    job.do("gpu('comm 1 0 2')")
    product.start(1)
    job.do("[(gpu('push step'), step(), gpu('pop')) for _ in range(4)] and 0")
    page = Page(browser, product, "report", product.stop().path)
    page.click_slice("longest(slices.filter((slice) => slice.kind === 'stall' && slice.step > 0))")
    assert page.texts("#selection code") == page.texts("#selection li")[:1] == [f"load ({SCRIPT}:{line_of('load')})"]


def test_a_suspect_has_its_clock_and_throttling(browser, product):
    nvml = FakeNvml(product, gpus=3)
    nvml.set(1, sm_clock=990, reasons=0x20)
    product.daemon(env=nvml.env)
    job = start_job(product, 3, env=nvml.env)
    for rank, process in enumerate(job):
        process.do(f"device {rank}; comm 1 {rank} 3")
    wait_until(lambda: nvml.log().count("init") == 2, "NVML to be opened")
    product.start(3)
    for process, forward_us in zip(job, (100_000, 200_000, 100_000)):
        process.send("; ".join([f"kernel forward {forward_us} 7; eager 1; kernel adam 5000 7; sync"] * 12))
    wait_until(lambda: all(process.has_answered() for process in job), "the steps")
    page = Page(browser, product, "report", product.stop().path)
    assert page.legend()[-2:] == ["SM clock", "throttled"]
    page.click("a", "Show it in the timeline")
    assert "990 MHz, throttled by" in page.text("#selection")


def test_a_real_capture_is_shown_whole(browser, product):
    page = Page(browser, product, "report", ROOT / "deploy/example/capture")
    assert "adam_update" in page.text("#breakdown") and "To stay quick" not in page.text("#timeline")
    assert page("timeline.capture.report.timeline.steps.length") == page.report["steps"]["count"]


def test_one_rank_with_no_steps(browser, product):
    page = Page(browser, product, "report", record(product, "kernel only 100 7").path)
    assert "No whole steps" in page.text("#steps")
    assert len(page.texts(".map button")) == 1 and page.rows() == [0]


def test_an_unknown_mesh_has_a_cell_for_each_rank(browser, product):
    product.daemon()
    ranks = start_job(product, ranks=3)
    product.start(3)
    for rank in ranks:
        rank.do("eager 5")
    page = Page(browser, product, "report", product.stop().path)
    assert page.report["mesh"]["source"] == "unknown" and "mesh is unknown" in page.text("#heat")
    assert page.texts(".map small") == ["rank 0", "rank 1", "rank 2"] and page.rows() == [0, 1, 2]


def test_missing_ranks_are_shown(browser, product):
    page = Page(browser, product, "report", simulate(product, pp=2, dp=2, tp=2, missing_ranks="2,3").path)
    assert page.texts("#quality .alarm")[0] == "! 2, 3"
    assert page.texts(".map .absent") == ["missing"]


def test_a_large_job_keeps_its_suspect_and_says_what_is_left_out(browser, product):
    options = {"pp": 4, "dp": 16, "tp": 4, "microbatches": 16, "layers": 4, "kernels_per_layer": 2, "steps": 4}
    page = Page(browser, product, "report", simulate(product, **options, fault="slow_gpu", fault_rank=201).path)
    assert page.path.stat().st_size < 8 << 20
    assert "only 1 of 4 steps" in page.text("#timeline") and "passes alone" in page.text("#timeline")
    assert {200, 201, 202, 203, 9, 73, 137} <= set(page.rows()) and not set(range(256)) <= set(page.rows())
    assert page("timeline.rows.find((row) => row.track?.rank.rank === 201).top - timeline.scroll") in range(700)
    page.click("#timeline button", "all")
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
    assert_text(["report", capture.path, "--full"], "HKR")
    assert_text(["diff", record(product, "eager 1").path, capture.path], "K")
    exported = json.dumps(json.loads(capture.export("json").read_bytes().decode()))
    assert all(json.dumps(initial + markup)[1:-1] in exported for initial in "HKR")

    page = Page(browser, product, "report", capture.path)
    shown = markup + r"\x1b[2J\x0d\xff\xe2\x80\xae"
    assert page.texts("#job") == ["J" + shown] and page("document.title") == "ndtrace: J" + shown
    assert {"H" + shown, "K" + shown, "R" + shown} <= set(page.texts("td"))
    assert page.texts("img") == [] and len(page.texts("script")) == 2
