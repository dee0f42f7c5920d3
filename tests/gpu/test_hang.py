"""`hang` names exactly the rank that was made to hold up an 8-rank job."""

import os
import signal
import time

from harness.gpu import Training

CULPRIT = 5
# Killing a client of MPS that has kernels queued can harm the other clients.
WITHOUT_MPS = {"CUDA_MPS_PIPE_DIRECTORY": None}


def start_training(product, **options):
    product.daemon()
    job = Training(product, env=WITHOUT_MPS, pp=2, dp=2, tp=2, layers=1, microbatches=2, fault_ms=6000, **options)
    job.wait_for_steps(6)
    return job


def diagnose(product):
    """Asks until there is a finding. Gives the causes with their ranks, and the roots."""
    for _ in range(8):
        time.sleep(0.5)
        began = time.monotonic()
        answer = product.json("hang", "-o", product.new_path("evidence"))
        took_s = time.monotonic() - began
        if answer["findings"]:
            break
    print(f"\nIn {took_s:.2f} s: {answer['summary']}", *(finding["summary"] for finding in answer["findings"]))
    assert took_s < 5
    return [(finding["cause"], finding["ranks"]) for finding in answer["findings"]], [
        root for finding in answer["findings"] for root in finding["roots"]
    ]


def test_a_sleep_a_stop_a_stuck_kernel_and_a_skipped_collective(product):
    job = start_training(product, item=True)
    assert product.json("hang")["state"] == "progressing"
    (pid,) = (rank["pid"] for rank in product.ranks() if rank["rank"] == CULPRIT)
    found = {}
    for fault in ("sleep", "sigstop", "stuck-gpu", "skip-collective"):
        if fault == "stuck-gpu":
            product.start(job.ranks)
        job.advance(2)
        job.plant(fault, CULPRIT)
        found[fault] = diagnose(product)
        if fault == "sigstop":
            os.kill(pid, signal.SIGCONT)
        if fault == "stuck-gpu":
            job.advance(1)
            product.stop()
    for (findings, roots), cause in zip(found.values(), ("never_entered", "stopped", "stuck_kernel", "skipped")):
        assert findings == [(cause, [CULPRIT])]
        assert roots[0]["pid"] == pid and roots[0]["gpu"].startswith("GPU-")
    assert "spin_kernel" in found["stuck-gpu"][1][0]["kernel"]
    assert found["skip-collective"][1][0]["operation"]["function"] == "AllReduce"


def test_a_killed_rank_is_named_after_torchrun_has_ended_the_others(product):
    job = start_training(product)
    job.plant("sigkill", CULPRIT)
    assert job.process.wait() != 0
    findings = diagnose(product)[0]
    if findings == [("dead", [])]:
        # Over sockets, a peer may abort before its next heartbeat.
        (candidates,) = (finding["candidates"] for finding in product.json("hang")["findings"])
        assert CULPRIT in candidates and len(candidates) <= job.ranks // 2
    else:
        assert findings == [("dead", [CULPRIT])]
