"""Recordings whose length is given in steps."""

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB, record, start_job
from harness.processes import wait_until
from harness.product import CLI, Capture


def step(number, nccl):
    """A step's number shows in how long its forward kernel takes. Its many kernels keep CUPTI's buffers moving."""
    exchange = "nccl 1 5 AllReduce:4096; nccl 1 5 AllReduce:8192; " if nccl else ""
    return f"kernel forward {number + 1} 7; eager 100; autograd eager 1; {exchange}kernel adam 20000 7"


def shown_steps(capture):
    """The numbers of the steps that the export marks."""
    (slices,) = capture.slices("step", "kernel").values()
    forward = [s for s in slices if s["cat"] == "kernel" and s["name"] == "forward"]
    steps = [s for s in slices if s["cat"] == "step"]
    return [round(k["dur"]) - 1 for s in steps for k in forward if s["ts"] <= k["ts"] + 0.5 < s["ts"] + s["dur"]]


def step_until_stopped(job, nccl, first=0):
    for number in range(first, 2000):
        if job.do(step(number, nccl) + "; cupti") == "idle":
            return
    raise AssertionError("the recording did not end by itself")


@pytest.mark.parametrize("nccl", [False, True], ids=["one_gpu", "nccl"])
def test_run_shows_exactly_the_steps_asked_for(product, nccl):
    path = product.new_path("capture")
    run = product.spawn([CLI, "run", "-o", path, "--skip-steps", "3", "--steps", "5", "--", FAKE_JOB], FAKE_ENV)
    run.do("comm 1 0 2")
    step_until_stopped(run, nccl)
    run.succeed()
    assert Capture(product, path).report()["steps"]["count"] == 5
    assert shown_steps(Capture(product, path)) == [3, 4, 5, 6, 7]


def test_run_does_not_record_a_long_run_of_skipped_steps(product):
    path = product.new_path("capture")
    run = product.spawn([CLI, "run", "-o", path, "--skip-steps", "300", "--steps", "4", "--", FAKE_JOB], FAKE_ENV)
    run.do("comm 1 0 2", *[step(number, nccl=True) for number in range(300)])
    step_until_stopped(run, nccl=True, first=300)
    run.succeed()
    capture = Capture(product, path)
    assert len(list(path.glob("part-*"))) == 1
    report = capture.report()
    assert report["steps"]["count"] == 4
    assert any("went unrecorded" in warning for warning in report["quality"]["warnings"])
    assert shown_steps(capture)[0] == pytest.approx(300, abs=2)


def test_start_ends_after_its_steps(product):
    product.daemon()
    job = start_job(product, ranks=2)
    for rank, process in enumerate(job):
        process.do(f"comm 1 {rank} 2")
    assert "after 4 steps" in product.cli("start", "--steps", "4").succeed().stdout
    for number in range(2000):
        if all([process.do(step(number, nccl=True) + "; cupti") == "idle" for process in job]):
            break
    assert number < 1999, "the recording did not end by itself"
    assert product.stop().report()["steps"]["count"] == 4


def test_a_recording_that_still_waits_for_its_steps_can_be_stopped(product):
    product.daemon()
    (job,) = start_job(product)
    job.do("comm 1 0 2", *[step(number, nccl=True) for number in range(20)])
    wait_until(lambda: product.ranks()[0]["operations"] == 40, "the ledger")
    product.start(1, "--skip-steps", "100000", "--steps", "4")
    job.do(step(20, nccl=True))
    report = product.stop().report()
    assert sum(rank["kernels"] for rank in report["ranks"]) == 0
    assert any("Nothing was recorded" in warning for warning in report["quality"]["warnings"])
    assert job.do("cupti") == "idle"


def test_a_job_that_ends_early_is_told_so(product):
    script = [step(number, nccl=False) for number in range(5)]
    report = record(product, *script, flags=["--skip-steps", "2", "--steps", "9"]).report()
    assert report["steps"]["count"] == 3
    assert any("3 of the 9 steps" in warning for warning in report["quality"]["warnings"])


def test_a_job_without_steps_is_told_so(product):
    product.daemon("--default-duration", "1s")
    (job,) = start_job(product)
    product.start(1, "--steps", "4")
    job.do("eager 1")
    wait_until(lambda: not product.json("status")["recording"], "the limit")
    assert any("No steps could be found" in warning for warning in product.stop().report()["quality"]["warnings"])


@pytest.mark.parametrize("flags", ["--steps 3 --duration 1s", "--steps 0", "--steps 1.5", "--skip-steps -1"])
def test_a_wrong_length_is_wrong_usage(product, flags):
    for arguments in (["start", *flags.split()], ["run", *flags.split(), "--", "true"]):
        process = product.cli(*arguments)
        assert process.exit_code == 2 and "steps" in process.stderr
