"""The agent beside torch.profiler, gRPC, DataLoader workers and JAX."""

import sys

import pytest
from harness.gpu import JOBS
from harness.processes import wait_until
from harness.product import assert_complete, assert_warns

SPINS = 21


def start_neighbours(product, *arguments, flags=()):
    product.daemon(*flags)
    job = product.inject(
        [sys.executable, JOBS / "neighbours.py", *arguments], {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    )
    product.wait_for_ranks(job, 1)
    return job


def profile(job):
    """Returns how many kernels torch.profiler saw."""
    return int(job.do("profiler-start", f"spin {SPINS}", "profiler-stop"))


def assert_right_times(product, job, when):
    product.start(1)
    by_events_us = float(job.do(f"spin {SPINS}"))
    capture = product.stop()
    report, kernels = capture.report(), capture.slices("kernel")[0]
    recorded_us = kernels[-1]["ts"] + kernels[-1]["dur"] - kernels[1]["ts"]
    print(f"\n{when}: {len(kernels)} kernels, {recorded_us:.0f} us against {by_events_us:.0f} us by events")
    print(report["quality"]["warnings"])
    assert_complete(report, ranks=1)
    assert (len(kernels), report["ranks"][0]["complete"]) == (SPINS, True)
    # Other tests share the GPU. A clock in ticks would be off by a factor of two.
    assert recorded_us == pytest.approx(by_events_us, rel=0.1)


def record_a_profile(product, job):
    """Checks that the recording is whole or says that it is not."""
    product.start(1)
    job.do(f"spin {SPINS}")
    seen = profile(job)
    job.do(f"spin {SPINS}")
    report = product.stop().report()
    (rank,) = report["ranks"]
    print(f"\nduring: ndtrace has {rank['kernels']} of {3 * SPINS} kernels, torch.profiler {seen} of {SPINS}")
    print(report["quality"]["warnings"])
    if rank["kernels"] != 3 * SPINS:
        assert not rank["complete"]
        assert_warns(report, "another profiler such as torch.profiler")


def test_torch_profiler_after_before_and_during_a_recording(product):
    job = start_neighbours(product, "torch")
    job.do("spin 2")
    assert_right_times(product, job, "before any profiler")
    assert profile(job) == SPINS
    assert_right_times(product, job, "after torch.profiler")
    record_a_profile(product, job)
    assert_right_times(product, job, "after both at once")
    assert profile(job) == SPINS
    job.succeed()


def test_torch_profiler_first_used_during_a_recording(product):
    job = start_neighbours(product, "torch")
    job.do("spin 2")
    record_a_profile(product, job)
    problem = product.ranks()[0]["problem"]
    assert_right_times(product, job, "afterwards")
    seen = profile(job)
    print(f"torch.profiler then sees {seen} of {SPINS} kernels")
    assert ("refused CUPTI" in problem) == (seen == 0)
    job.succeed()


def test_start_beside_blocking_copies(product):
    job = start_neighbours(product, "torch", flags=["--lead", "2s"])
    job.do("tolist 0")
    # The first copy is under way when the agent's callbacks come on, and the second when it is to begin.
    job.send("tolist 1", "tolist 7")
    print("\n", product.start(1)["limited"])
    job.do("spin 2")
    job.do(f"spin {SPINS}")
    report = product.stop().report()
    job.succeed()
    assert_complete(report, ranks=1)
    assert report["ranks"][0]["kernels"] >= SPINS


def test_a_kernel_behind_tolist_is_named_or_status_says_why_not(product):
    job = start_neighbours(product, "torch")
    product.start(1)
    job.do("spin 2")
    job.send("tolist 10")

    def explained():
        named = any(finding["cause"] == "stuck_kernel" for finding in product.json("hang")["findings"])
        return named or "Tensor.tolist()" in product.ranks()[0]["problem"]

    wait_until(explained, "the kernel or the reason", timeout_s=9)
    job.succeed()


def test_grpc_and_data_loader_workers(product):
    job = start_neighbours(product, "torch", "grpc")
    job.do("spin 2")
    product.start(1)
    assert job.do("load") == str(2 * sum(range(64)))
    assert job.do("grpc") == "HELLO"
    report = product.stop().report()
    job.succeed()
    (rank,) = report["ranks"]
    print(f"\n16 batches: {rank['kernels']} kernels, {rank['copies']} copies")
    assert_complete(report, ranks=1)
    assert (rank["kernels"], rank["copies"]) == (16, 32)


def test_a_jax_job_records(product):
    job = start_neighbours(product, "jax")
    job.do("multiply 1")
    product.start(1)
    assert float(job.do("multiply 50")) == 1
    report = product.stop().report()
    job.succeed()
    (rank,) = report["ranks"]
    print(f"\n50 products: {[(kernel['name'][:40], kernel['count']) for kernel in rank['top_kernels']]}")
    assert_complete(report, ranks=1)
    assert rank["kernels"] >= 50 and rank["kernels"] % 50 == 0
