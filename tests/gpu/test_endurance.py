"""Long and rough use neither wears the job down nor loses what was recorded."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness.gpu import kernels_program, training
from harness.product import assert_complete, assert_warns, kernel_counts


def start_kernels(product):
    product.daemon("--lead", "1ms")
    job = product.inject([kernels_program()])
    product.wait_for_ranks(job, 1)
    return job


def resident_mib(job):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{job.pid}/status").read_text())[1]) / 1024


def test_200_recordings_of_a_busy_process_keep_exact_counts(product):
    job = start_kernels(product)
    job.do("threads 1", "noise")
    reports, memory, began = [], [], time.monotonic()
    with ThreadPoolExecutor(1) as reader:
        while len(reports) < 200 and time.monotonic() < began + 125:
            product.start(1)
            job.do(f"threads {20 + len(reports) % 7}")
            reports.append(reader.submit(product.stop().report))
            memory.append(resident_mib(job))
    job.succeed()
    ranks = [report.result()["ranks"][0] for report in reports]
    print(f"\n{len(ranks)} cycles in {time.monotonic() - began:.0f} s, {sum(r['kernels'] for r in ranks)} kernels")
    print(f"resident MiB at every 20th: {[round(mib) for mib in memory[::20]]}")
    for cycle, (report, rank) in enumerate(zip(reports, ranks)):
        assert_complete(report.result(), ranks=1)
        counts, launches = kernel_counts(rank), 4 * (20 + cycle % 7)
        assert (counts["thread_kernel"], counts["node_kernel"], rank["complete"]) == (launches, 10 * launches, True)
        assert counts["noise_kernel"] > 0
    assert len(ranks) == 200, "the counts were exact, but the cycles too slow"


# Alone, since CUDA tells only how much of the GPU's memory all its processes use.
@pytest.mark.alone
def test_30_million_kernels_leave_memory_flat(product):
    job = start_kernels(product)
    product.start(1)
    host, gpu, began = [], [], time.monotonic()
    for _ in range(10):
        gpu.append(int(job.do("flood 3000", "memory")))
        host.append(round(resident_mib(job)))
    print(f"\n{time.monotonic() - began:.0f} s. MiB after each 3 million, host: {host}, GPU: {gpu}")
    (rank,) = product.stop().report()["ranks"]
    job.succeed()
    activity = rank["records"]["activity"]
    print(activity, rank["losses"])
    assert activity["produced"] == activity["stored"] + activity["lost"] == 30_000_000
    assert rank["kernels"] == activity["stored"] > 27_000_000
    # A leak of two bytes a kernel would show.
    assert min(host[-3:]) - max(host[:3]) < 32
    assert min(gpu[-3:]) - max(gpu[:3]) < 32


def test_seeded_training_has_the_same_losses_to_the_bit(product):
    env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    command = training(steps=40, nvtx=True, deterministic=True)
    untraced = product.spawn(command, env)
    capture, traced = product.run(command, "--level", "full", env=env)
    losses = re.findall(r"loss (\S+)", untraced.succeed().stdout)
    report = capture.report()
    print(f"\n{len(losses)} losses from {losses[0]} to {losses[-1]}; {report['ranks'][0]['kernels']} kernels recorded")
    assert len(set(losses)) == 40
    assert traced.stdout == untraced.stdout
    assert_complete(report, ranks=1)


# Alone, since killing a client of MPS that has kernels queued can harm the other clients.
@pytest.mark.alone
@pytest.mark.parametrize("kernel_us", [200, 5000])
def test_sigkill_costs_at_most_the_last_second(product, kernel_us):
    job = start_kernels(product)
    product.start(1)
    job.do(f"busy {kernel_us}")
    # Shortly before a flush is due, which is the worst moment.
    job.wait_for(lambda: int(job.do("count")) * kernel_us > 1_900_000, "two seconds of work")
    ran = int(job.do("count"))
    job.signal(signal.SIGKILL)
    report = product.stop().report()
    (rank,) = report["ranks"]
    missing_s = (ran - rank["kernels"]) * rank["span_ns"] / rank["kernels"] / 1e9
    print(f"\n{ran} kernels of {kernel_us} us had run, {rank['kernels']} are stored: {missing_s:.2f} s are missing")
    assert missing_s <= 1
    assert not rank["complete"]
    assert_warns(report, "its end is missing")
