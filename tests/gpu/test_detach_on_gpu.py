"""Real jobs survive `start --detach`, with the same losses and exact counts."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.gpu import Training, kernels_program
from harness.product import assert_complete, kernel_counts

CYCLES = 200
DONE = {"state": "done", "reason": None}
DDP = {"dp": 2, "data_parallel": "ddp", "layers": 1, "microbatches": 2}
LAYOUTS = {"ddp": DDP, "pipeline": {"pp": 2, "layers": 1, "microbatches": 2}}


def cycle(product, process, ranks, work, wait=lambda: None):
    """Returns the capture and each rank's outcome."""
    product.start(ranks, "--detach")
    work()
    capture = product.stop()
    return capture, process.wait_for(lambda: wait() or product.detach_outcomes(), "the outcome of --detach")


def reports_of_cycles(product, process, ranks, work, wait=lambda: None):
    reports, began = [], time.monotonic()
    with ThreadPoolExecutor(1) as reader:
        for number in range(CYCLES):
            capture, outcomes = cycle(product, process, ranks, work, wait)
            assert outcomes == [DONE] * ranks, f"in cycle {number}"
            reports.append(reader.submit(capture.report))
    print(f"\n{CYCLES} cycles in {time.monotonic() - began:.0f} s")
    for report in reports:
        assert_complete(report.result(), ranks)
        assert all(rank["complete"] for rank in report.result()["ranks"])
    return [report.result() for report in reports]


@pytest.mark.parametrize("name", LAYOUTS)
def test_200_cycles_leave_the_losses_as_they_are(product, name):
    product.daemon("--lead", "1ms")
    options = dict(env={"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}, deterministic=True, synchronize=True, **LAYOUTS[name])
    untraced, job = Training(product, traced=False, **options), Training(product, **options)
    job.wait_for_steps(2)
    reports_of_cycles(product, job.process, 2, lambda: job.advance(2))
    job.finish()
    untraced.wait_for_steps(job.steps_done())
    untraced.finish()
    losses, expected = (re.findall(r"loss (\S+)", each.process.stdout) for each in (job, untraced))
    print(f"{len(losses)} losses")
    assert len(set(losses)) > CYCLES and losses == expected[: len(losses)]


def test_200_cycles_beside_several_launching_threads(product):
    product.daemon("--lead", "1ms")
    job = product.inject([kernels_program()])
    product.wait_for_ranks(job, 1)
    job.do("workers 1", "bursts")
    reports = reports_of_cycles(product, job, 1, lambda: job.do("workers 25"), lambda: job.do(*["sync"] * 5))
    job.succeed()
    assert {kernel_counts(report["ranks"][0])["thread_kernel"] for report in reports} == {100}


@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_a_job_that_replays_a_graph_survives(product, when):
    product.daemon("--lead", "1ms")
    job = Training(product, graph=True, synchronize=True, **DDP)
    job.wait_for_steps(2)
    job.replay_graph(when != "after")
    for _ in range(10):
        job.replay_graph(when == "during")
        _, outcomes = cycle(product, job.process, 2, lambda: job.advance(2))
        if when == "during":
            assert all(each["state"] == "skipped" and "CUDA graphs" in each["reason"] for each in outcomes)
        else:
            assert outcomes == [DONE] * 2
        job.replay_graph(True)
    job.finish()
