"""`start --detach` takes CUPTI out of a process where that is safe, and `status` says why not elsewhere."""

import random

import pytest
from harness.fakes import FAKES, start_job
from harness.processes import wait_until
from harness.product import assert_complete

DONE = {"state": "done", "reason": None}


def begin(product, env=None):
    product.daemon("--lead", "1ms")
    return start_job(product, env=env)[0]


def outcome(product, job):
    """The job waits for its GPU after each line, as a training loop may after each step."""
    return wait_until(lambda: job.do("eager 1") or product.detach_outcomes(), "an outcome")[0]


def record(product, job, *lines, flags=("--detach",)):
    product.start(1, *flags)
    job.do("eager 5", *lines)
    return product.stop()


def assert_skipped(product, job, reason):
    found = outcome(product, job)
    assert found["state"] == "skipped" and reason in found["reason"]
    assert f"CUPTI was not detached, since {found['reason']}." in product.cli("status").stdout
    assert job.do("cupti") != "detached"


def test_recordings_with_detach_between_them_keep_exact_counts(product):
    job = begin(product)
    assert product.ranks()[0]["detach"] is None
    for kernels in random.Random(1).sample(range(1, 500), 4):
        report = record(product, job, f"threads 3 eager {kernels}").report()
        assert_complete(report, ranks=1)
        assert report["ranks"][0]["kernels"] == 5 + 3 * kernels
        assert outcome(product, job) == DONE
        assert (job.do("cupti"), product.ranks()[0]["state"]) == ("detached", "watching")
    status = product.cli("status").stdout
    assert "CUPTI was detached" in status and "stays loaded" not in status
    job.succeed()


def test_it_waits_for_the_jobs_own_synchronisation_even_across_another_recording(product):
    job = begin(product)
    for _ in range(2):
        assert record(product, job).report()["ranks"][0]["kernels"] == 5
        assert product.ranks()[0]["detach"]["state"] == "waiting"
    assert "when the job next synchronises" in product.cli("status").stdout
    assert outcome(product, job) == DONE


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_graph_that_never_ran_under_cupti_is_no_obstacle(product, when):
    job = begin(product)
    job.do(f"graph 3 {int(when == 'before')}")
    record(product, job)
    assert outcome(product, job) == DONE
    job.do("replay 2")
    job.succeed()


@pytest.mark.parametrize("when", ["during", "while waiting", "between recordings"])
def test_a_graph_that_ran_under_cupti_keeps_it_for_good(product, when):
    job = begin(product)
    job.do("graph 3 0")
    if when == "between recordings":
        record(product, job, flags=())
        job.do("replay 1")
    record(product, job, f"replay {int(when == 'during')}; eager 1")
    if when == "while waiting":
        job.do("replay 1")
    assert_skipped(product, job, "CUDA graphs")
    record(product, job)
    assert_skipped(product, job, "CUDA graphs")
    job.do("replay 1")
    job.succeed()


@pytest.mark.parametrize("when", ["before", "during"])
def test_another_profiler_keeps_cupti(product, when):
    job = begin(product)
    profile = "call FakeProfilerStart; kernel work 20000 7; sync; eager 1; call FakeProfilerStop"
    job.do(f"load {FAKES}/libprofiler.so.1", profile if when == "before" else "sync")
    record(product, job, profile if when == "during" else "sync")
    assert_skipped(product, job, "another profiler")


def test_a_second_gpu_in_the_process_keeps_cupti(product):
    job = begin(product, {"FAKE_CUDA_DEVICES": 2})
    record(product, job, "gpu 1 eager 1")
    assert_skipped(product, job, "several CUDA contexts")


def test_a_refusal_by_cupti_is_told(product):
    job = begin(product, {"FAKE_CUPTI_FAIL": "cuptiFinalize"})
    record(product, job)
    assert_skipped(product, job, "CUPTI refused")
    assert job.do("cupti") == "idle"


def test_a_job_that_never_synchronises_keeps_cupti(product):
    job = begin(product)
    record(product, job)
    found = wait_until(product.detach_outcomes, "the agent to give up", timeout_s=90)[0]
    assert found["state"] == "skipped" and "torch.cuda.synchronize()" in found["reason"]
    assert job.do("cupti") == "idle"
    job.succeed()
