"""A busy core and a second process on the GPU get their causes, from the real scheduler and the real NVML."""

import json
import os

import pytest
from harness.gpu import Training, kernels_program, training_in_turn


def causes(report):
    return [(finding["kind"], finding["ranks"], finding["cause"]) for finding in report["findings"] if finding["cause"]]


@pytest.mark.turns
def test_a_busy_core_gets_its_cause_and_a_healthy_job_none(product):
    product.daemon()
    with training_in_turn(product, dp=4, data_parallel="ddp", microbatches=4, layers=8) as job:
        product.start(job.ranks)
        job.advance(60)
        healthy = product.stop()

        pid = next(rank["pid"] for rank in product.ranks() if rank["rank"] == 2)
        core = {max(os.sched_getaffinity(0))}
        busy = [product.spawn(["sh", "-c", "while :; do :; done"]) for _ in range(6)]
        for thread in [*(process.pid for process in busy), pid]:
            os.sched_setaffinity(thread, core)
        product.start(job.ranks)
        job.advance(20)
        contended = product.stop()
        for process in busy:
            process.kill()

    report = healthy.report()
    print(f"\n{report['quality']['not_checked']}\n{product.cli('report', contended.path).stdout}")
    assert causes(report) == []
    assert "GPU counters" not in str(report["quality"]["not_checked"])
    events = json.loads(healthy.export("json").read_text())["traceEvents"]
    counters = {event["name"]: list(event["args"].values()) for event in events if event["ph"] == "C"}
    print(counters)
    assert counters["sm_clock_mhz"][0] > 0 and counters["power_mw"][0] > 0
    assert causes(contended.report())[:1] == [("slow_host", [2], "cpu_contention")]


@pytest.mark.alone
def test_a_second_process_on_the_gpu_gets_its_cause(product):
    """With one GPU no rank differs from its peers, so this is shown against the steps before that process came."""
    product.daemon()
    job = Training(product, hidden=4096, tokens=4096, microbatches=2)
    job.wait_for_steps(5)
    product.start(1)
    job.advance(20)
    alone = product.json("fetch", "-o", product.new_path("capture"))["capture"]
    other = product.spawn([kernels_program()])
    other.do("busy 1000")
    job.advance(20)
    capture = product.stop()
    other.kill()
    job.finish()

    print(product.cli("report", capture.path).stdout)
    assert product.json("report", alone)["findings"] == []
    report = capture.report()
    assert causes(report) == [("slow_gpu", [0], "shared_gpu")]
    (gpu,) = report["findings"][0]["gpus"]
    smi = ["nvidia-smi", "--query-gpu=index,pci.bus_id", "--format=csv,noheader", f"--id={gpu['uuid']}"]
    index, address = product.spawn(smi).succeed().stdout.strip().lower().split(", ")
    assert int(index) == gpu["index"] and address.endswith(gpu["pci_address"])
